"""Generation by llama.cpp's server, which runs a prompt once and copies its cache to the other samples."""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from typing import Any

from fastrl.bench.serving import CHECK_TOKENS, Turns, serve_generation

LOOPBACK = "127.0.0.1"


def play(turns: Turns, program: str, converted: str, flags: list[str]) -> None:
    workload = turns.workload
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    per_slot = max(workload.prompt_tokens + workload.new_tokens, 2 * CHECK_TOKENS) + 2
    settings = {
        "model": converted,
        "host": LOOPBACK,
        "port": port,
        "threads": workload.threads,
        "parallel": workload.sequences,
        "ctx-size": workload.sequences * per_slot,
        "cache-type-k": "f32",
        "cache-type-v": "f32",
        "cache-ram": 0,  # no prompt comes back, so saving them would only cost
    }
    arguments = [word for name, value in settings.items() for word in (f"--{name}", str(value))]

    def generate(prompts: list[list[int]], samples: int, tokens: int, greedy: bool) -> list[list[int]]:
        request = {
            "prompt": prompts,
            "n_cmpl": samples,
            "n_predict": tokens,
            "ignore_eos": True,
            "samplers": ["temperature"],
            "temperature": float(not greedy),
            "return_tokens": True,
            "response_fields": ["tokens"],
        }
        results = _call(port, "/completion", request)
        return [result["tokens"] for result in (results if isinstance(results, list) else [results])]

    with subprocess.Popen([program, *arguments, *flags], stdin=subprocess.DEVNULL) as server:
        try:
            _wait_for(server, port)
            serve_generation(turns, generate)
        finally:
            server.kill()


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        time.sleep(0.1)
        with contextlib.suppress(ConnectionError):
            _call(port, "/health")
            return
    raise RuntimeError(f"llama-server ended with status {server.returncode}")


def _call(port: int, path: str, body: Any = None) -> Any:
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"llama-server answered {response.status}: {response.read().decode()}")
        return json.load(response)
