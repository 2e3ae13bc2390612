"""Runs TRL's own tests of a trainer against the drop-in, offline, on tiny models that it makes itself.

python -m bench.trl_tests CHECKOUT [--trainer GRPO] [pytest's arguments, such as -k peft]

CHECKOUT is a checkout of TRL, whose `trl` is the one that runs. A test that fails is run again on TRL's own
trainer: some need the hub's tokenizers or a GPU. It exits with status 1 if any fails only on the drop-in.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

ORGANISATION = "trl-internal-testing"  # a folder of that name hides the hub's from transformers and datasets
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
# The start of a model's class -> its model_type, and TRL's name for its chat template.
FAMILIES = {
    "Cohere2": ("cohere2", "qwen2_5"),
    "Gemma2": ("gemma2", "qwen2_5"),
    "GptOss": ("gpt_oss", "qwen2_5"),
    "Llama": ("llama", "qwen2_5"),
    "Mistral": ("mistral", "qwen2_5"),
    "Qwen2": ("qwen2", "qwen2_5"),
    "Qwen3": ("qwen3", "qwen3"),
    "Qwen3Moe": ("qwen3_moe", "qwen3"),
}


def make_models(source, folder):
    import transformers

    for name, family, head in {
        *re.findall(rf'{ORGANISATION}/(tiny-(\w+?)For(CausalLM|Seq\w+)[^"]*)"', source)
    }:
        if family not in FAMILIES:
            continue
        kind, template = FAMILIES[family]
        tokenizer = make_tokenizer(template)
        ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        more = EXPERTS if kind in ("gpt_oss", "qwen3_moe") else {}
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(tokenizer), bos_token_id=None, num_labels=1, **SIZES, **ids, **more
        )
        transformers.set_seed(0)
        getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def make_tokenizer(template):
    import trl
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    text = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text(encoding="utf-8")
    ends = {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=text, **ends)


def make_data(folder):
    """The data set that the tests call "zen", in the layouts that they ask for and with other words."""

    def row(number, layout):
        texts = {
            "prompt": f"Count to {number}" + ", please" * (number % 3),
            "chosen": " 1 2",
            "rejected": " no",
        }
        if layout.startswith("conversational"):
            roles = {key: "user" if key == "prompt" else "assistant" for key in texts}
            texts = {key: [{"role": roles[key], "content": text}] for key, text in texts.items()}
        return {"prompt": texts["prompt"]} if layout.endswith("only") else texts

    configs = []
    for layout in (f"{a}_{b}" for a in ("standard", "conversational") for b in ("prompt_only", "preference")):
        (folder / layout).mkdir(parents=True)
        splits = {"train": range(17), "test": range(17, 19)}
        for split, numbers in splits.items():
            lines = (json.dumps(row(number, layout)) + "\n" for number in numbers)
            (folder / layout / f"{split}.jsonl").write_text("".join(lines))
        files = [{"split": split, "path": f"{layout}/{split}.jsonl"} for split in splits]
        configs.append({"config_name": layout, "data_files": files})
    (folder / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")


class Tally:
    """A plugin for pytest, which gives the tests a trainer and notes what of fastrl's each has used."""

    def __init__(self, trainer):
        self.trainer, self.outcomes, self.reached, self.left = trainer, {}, set(), {}

    @pytest.fixture(autouse=True)
    def watched(self, request, monkeypatch):
        from fastrl.integrations.trl import _online, _trainers

        test = request.node.nodeid

        def reaching(function):
            return lambda *args, **kwargs: self.reached.add(test) or function(*args, **kwargs)

        def leaving(trainer, part, reason):
            self.reached.add(test)
            self.left.setdefault(test, {})[part] = str(reason)

        monkeypatch.setattr(request.module, self.trainer.__name__, self.trainer)
        monkeypatch.setattr(_online, "complete", reaching(_online.complete))
        for module in (_online, _trainers):
            monkeypatch.setattr(module, "Scores", reaching(module.Scores))
            monkeypatch.setattr(module, "left_to_trl", leaving)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes.setdefault(report.nodeid, report.outcome)

    def tests(self, outcome):
        return {test for test, own in self.outcomes.items() if own == outcome}


def run(trainer, checkout, arguments):
    tally = Tally(trainer)
    pytest.main([f"--rootdir={checkout}", "-q", "--tb=line", "-pno:cacheprovider", *arguments], [tally])
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=lambda text: Path(text).expanduser().resolve())
    parser.add_argument("--trainer", choices=["GRPO", "RLOO", "DPO"], default="GRPO")
    args, for_pytest = parser.parse_known_args()
    file = args.checkout / "tests" / f"test_{args.trainer.lower()}_trainer.py"
    if not file.is_file():
        parser.error(f"{args.checkout} is not a checkout of TRL: it has no tests/{file.name}")

    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": f"{folder}/cache"}
        sys.path[:] = [str(args.checkout), *map(os.path.abspath, sys.path)]
        os.chdir(folder)
        import torch
        import trl

        from fastrl.integrations.trl import _trainers

        if not torch.cuda.is_available():  # the tests count on a GPU for TRL's default of bfloat16
            config = getattr(trl, f"{args.trainer}Config")
            finish = config.__post_init__
            config.__post_init__ = lambda self: setattr(self, "use_cpu", True) or finish(self)
        make_models(file.read_text(encoding="utf-8"), Path(ORGANISATION))
        make_data(Path(ORGANISATION, "zen"))
        name = f"{args.trainer}Trainer"
        ours = run(getattr(_trainers, name), args.checkout, [str(file), *for_pytest])
        again = [f"{args.checkout}/{test}" for test in sorted(ours.tests("failed"))]
        faults = run(getattr(trl, name), args.checkout, again).tests("passed") if again else set()

    reached = ours.reached & ours.tests("passed")
    print(f"\n{len(ours.tests('passed'))} passed, {len(ours.tests('skipped'))} skipped")
    print(f"{len(again) - len(faults)} fail on TRL's own trainer too, and {len(faults)} only on the drop-in")
    print(*(f"  {test}\n" for test in sorted(faults)), sep="", end="")
    print(f"{len(reached - {*ours.left})} of the {len(reached)} that pass through fastrl stay wholly on it")
    causes = Counter(f"{part}: {why}" for test in reached for part, why in ours.left.get(test, {}).items())
    print(*(f"  {count} x {cause}" for cause, count in causes.most_common()), sep="\n")
    return int(bool(faults) or not reached)


if __name__ == "__main__":
    sys.exit(main())
