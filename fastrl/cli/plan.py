"""fastrl plan"""

import argparse
import re

import torch

from fastrl.cli import runs
from fastrl.learner.footprint import MIB
from fastrl.learner.plan import free_memory
from fastrl.models.loading import resolve_device
from fastrl.models.scratch import scratch_shape
from fastrl.train import TrainConfig, load_config
from fastrl.train.planning import plan_run

CUDA_CONTEXT = 512 * MIB  # what a process takes of a GPU before its first tensor


def run(args: list[str]) -> int:
    parser = runs.run_parser(TrainConfig, "RECIPE | config.toml")
    parser.prog = "fastrl plan"
    parser.description = (
        "Show how `fastrl train` with these flags would use a device's memory, and fail\n"
        "if it would not fit. It reads only the model's config, and needs no GPU."
    )
    about = "The device has this much memory, such as 24GiB. By default the plan is for what is free here."
    parser.add_argument("--memory", type=_bytes, default=None, metavar="SIZE", help=about)
    about = "The longest prompt has this many tokens. Default: 512."
    parser.add_argument("--prompt-tokens", type=_count, default=512, metavar="N", help=about)
    about = "torchrun starts this many processes, each with such a device. Default: 1."
    parser.add_argument("--ranks", type=_count, default=1, metavar="N", help=about)
    base, flags, _ = runs.parse(parser, args)
    size, prompt_tokens, ranks = (flags.pop(name) for name in ("memory", "prompt_tokens", "ranks"))
    config = TrainConfig(**flags) if base is None else load_config(base, **flags)
    if config.fsdp and ranks == 1:
        raise ValueError("--fsdp shards the model over several processes: give their number with --ranks")
    if scratch_shape(config.model):
        raise ValueError(f"{config.model} is made when its run begins, so it has no config to plan from")

    if size and re.fullmatch(r"cuda(:\d+)?", config.device):
        device = torch.device(config.device)
    elif config.device.startswith("cuda") and not size and not torch.cuda.is_available():
        parser.error("there is no GPU here, so give the size of the one to plan for, as in --memory 24GiB")
    else:
        device = resolve_device(config.device)
    memory = max(1, size - CUDA_CONTEXT * (device.type == "cuda")) if size else free_memory(device)
    print(plan_run(config, device, memory, prompt_tokens, ranks))
    return 0


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt])(i?b|i)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24GiB, 80GB or 512MiB")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** ("mgt".index(match[2]) + 2))


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
