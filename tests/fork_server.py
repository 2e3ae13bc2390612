"""Imported once by the server behind forked.py: all that a run would otherwise do anew in each process."""

import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

for name in (
    *("forked", "tiny", "fastrl.cli.train", "fastrl.parallel.sharding", "fastrl.ops.backends.cpu"),
    *("torch._dynamo", "torch.distributed.checkpoint", "transformers.models.llama.modeling_llama"),
):
    importlib.import_module(name)
get_checkpoint_conversion_mapping("llama")  # compiles hundreds of patterns
