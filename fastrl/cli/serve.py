"""fastrl serve"""

import os
import signal
from argparse import ArgumentParser

from fastrl.cli.flags import Parser


def run(args: list[str]) -> int:
    flags = _parser().parse_args(args)

    from fastrl import chat
    from fastrl.config.base import as_options
    from fastrl.engine import Engine
    from fastrl.serve import Server
    from fastrl.serve.listener import bind
    from fastrl.serve.server import check_address

    key = (os.environ.get("FASTRL_API_KEY") or None) if flags.api_key is None else flags.api_key
    check_address(flags.host, key)
    bind(flags.host, flags.port).close()  # a port that is taken should not surface after the model has loaded
    variables = as_options(flags.chat_template_kwargs)
    engine = Engine.from_pretrained(
        os.path.expanduser(flags.model),
        flags.dtype,
        flags.device,
        max_batch=flags.max_batch,
        cache_bytes=flags.cache_gib and int(flags.cache_gib * 2**30),
    )
    if engine.tokenizer is not None:
        chat.configure(engine.tokenizer, flags.chat_template_file, variables)
    name = flags.name or flags.model
    with Server(
        engine, name, host=flags.host, port=flags.port, api_key=key, max_queue=flags.max_queue
    ) as server:
        usual = signal.signal(signal.SIGTERM, lambda *_: server.stop())
        try:
            print(f"Serving {name} at {server.endpoint.base_url}", flush=True)
            server.run()
        finally:
            signal.signal(signal.SIGTERM, usual)
    return 0


def _parser() -> ArgumentParser:
    parser = Parser("fastrl serve", description="Serve a model to OpenAI's clients.", allow_abbrev=False)
    add = parser.add_argument
    add("--model", required=True, help="The model, as a Hugging Face name or a folder.")
    add("--name", help="Requests call the model by this name. By default it is --model as given.")
    add("--host", default="127.0.0.1", help="Listen on this address. Any but loopback needs a key.")
    add("--port", type=int, default=8000, metavar="N", help="Listen on this port; 0 takes a free one.")
    add("--api-key", metavar="KEY", help="Requests must carry this key. FASTRL_API_KEY sets it unseen by ps.")
    add(
        "--device",
        default="auto",
        help="The device is cpu, cuda or cuda:N; auto takes a GPU if there is one.",
    )
    precisions = ("auto", "float32", "bfloat16", "int8")
    add("--dtype", default="auto", choices=precisions, help="Generation runs in this precision.")
    add("--cache-gib", type=size, metavar="X", help="The KV cache takes at most this many GiB.")
    add(
        "--max-batch", type=count, default=256, metavar="N", help="This many completions are decoded at once."
    )
    waiting = "This many completions may be running or waiting. Further requests get status 429."
    add("--max-queue", type=count, default=4096, metavar="N", help=waiting)
    add("--chat-template-file", metavar="FILE", help="Use this Jinja file in place of the model's template.")
    variables = "Give the chat template these variables, such as enable_thinking=false."
    add(
        "--chat-template-kwargs", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help=variables
    )
    return parser


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def size(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError
    return float(text)
