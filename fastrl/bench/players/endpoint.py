"""Generation through `fastrl serve`, by a client of the openai package for each prompt."""

import asyncio
import subprocess
import sys
from typing import Any

from openai import AsyncOpenAI

from fastrl.bench.serving import Turns, serve_generation


def play(turns: Turns, dtype: str, stream: bool) -> None:
    workload = turns.workload
    command = [sys.executable, "-m", "fastrl", "serve", "--model", workload.folder, "--name", "bench"]
    command += ["--port", "0", "--api-key", "bench", "--dtype", dtype, "--device", workload.device]
    command += ["--cache-gib", "2"] if workload.device == "cuda" else []  # several engines share the GPU
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, asyncio.Runner() as runner:
        try:
            assert server.stdout is not None
            if not (banner := server.stdout.readline()):
                raise RuntimeError(f"fastrl serve ended with status {server.wait()}")
            url = banner.split()[-1]
            clients = [AsyncOpenAI(base_url=url, api_key="bench") for _ in range(workload.prompts)]

            async def ask(client: AsyncOpenAI, prompt: list[int], tokens: int, greedy: bool) -> list[int]:
                reply: Any = await client.completions.create(
                    model="bench",
                    prompt=prompt,
                    max_tokens=tokens,
                    temperature=float(not greedy),
                    stream=stream,
                    extra_body={"ignore_eos": True, "return_token_ids": True},
                )
                parts = [part async for part in reply] if stream else [reply]
                return [token for part in parts for token in part.choices[0].token_ids]

            async def ask_all(prompts: list[list[int]], tokens: int, greedy: bool) -> list[list[int]]:
                asked = (
                    ask(client, prompt, tokens, greedy)
                    for client, prompt in zip(clients, prompts, strict=True)
                )
                return await asyncio.gather(*asked)

            serve_generation(
                turns,
                lambda prompts, _, tokens, greedy: runner.run(ask_all(prompts, tokens, greedy)),
                exact=dtype == "float32",
            )
        finally:
            server.terminate()
