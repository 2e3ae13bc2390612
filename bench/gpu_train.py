"""Teaches a random-weight model to write even tokens. Usage: gpu_train.py DEVICE REPORT"""

import json
import sys
import warnings
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from fastrl import Engine, SamplingParams
from fastrl.rewards.scoring import Scorer
from fastrl.rollout.collector import Collector
from fastrl.train.learner import Learner
from fastrl.train.loop import Loop
from fastrl.types import Problem

LEAST_RISE = 0.2  # from about 0.5; the mean of three steps has a standard error of 0.01 to 0.02
MOST_GAP = 0.05  # between the sampler's and the learner's log-probs, for the mean token of any step


def even(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [fmean(token % 2 == 0 for token in tokens) for tokens in completion_ids]


def make_loop(device: str) -> Loop:
    small = device == "cpu"
    width, vocab, tokens = (32, 16, 4) if small else (256, 256, 16)
    torch.manual_seed(0)
    shape = Qwen3Config(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=width // 4,
        max_position_embeddings=256,
    )
    model = Qwen3ForCausalLM(shape).to(device).eval()
    config: Any = SimpleNamespace(  # in place of a TrainConfig, which needs pydantic
        algorithm="dr_grpo",
        steps=20 if small else 40,
        prompts_per_step=8,
        max_tokens=tokens,
        temperature=1.0,
        learning_rate=1e-2 if small else 1e-3,
        weight_decay=0.0,
        max_grad_norm=1.0,
        epochs=1,
        clip=None,
        clip_high=None,
        kl_coef=0.0,
        kl_target=None,
        gamma=1.0,
        lam=1.0,
        importance_cap=2.0,
        micro_batch_tokens=None,
        seed=0,
    )
    words = Tokenizer(models.WordLevel({str(token): token for token in range(vocab)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    problems = [Problem(" ".join(map(str, x))) for x in torch.randint(vocab, (64, 2 * tokens + 5)).tolist()]
    engine = Engine(
        model, PreTrainedTokenizerFast(tokenizer_object=words), dtype="bfloat16", cache_bytes=1 << 26
    )
    sampling = SamplingParams(n=8, max_tokens=tokens, ignore_eos=True)
    learner = Learner(model, config, autocast=True)
    return Loop(Collector(engine, Scorer([even])), learner, problems, sampling)


def train(device: str) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        loop = make_loop(device)
        steps: list[Any] = [loop.step()[0] for _ in range(loop.config.steps)]
    rewards = [step["reward"] for step in steps]
    before, after = fmean(rewards[:3]), fmean(rewards[-3:])
    gaps = [step["sampler_gap"] for step in steps if step["sampler_gap"] is not None]
    state = {str(x.dtype) for entry in loop.learner.optimizer.state.values() for x in entry.values()}

    faults = [str(warning.message) for warning in caught if str(warning.message).startswith("fastrl:")]
    if not after >= before + LEAST_RISE:
        faults.append(f"the reward went from {before:.2f} to {after:.2f}, and must rise by {LEAST_RISE}")
    if not all(gap <= MOST_GAP for gap in gaps):
        faults.append(f"the sampler's log-probs are more than {MOST_GAP} from the learner's")
    if state != {"torch.float32"}:
        faults.append(f"the optimiser's state is {sorted(state)}, not float32")
    return {
        "faults": faults,
        "reward_before": before,
        "reward_after": after,
        "largest_sampler_gap": max(gaps, default=None),
        "rewards": rewards,
        "sampler_gaps": gaps,
    }


if __name__ == "__main__":
    report = train(sys.argv[1])
    Path(sys.argv[2]).write_text(json.dumps(report))
    sys.exit("\n".join(report["faults"]) or 0)
