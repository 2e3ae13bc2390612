"""Whole RL steps on random models of real shapes. Usage: gpu_steps.py DEVICE REPORT PLAYER:JOB ..."""

import copy
import gc
import importlib.util
import itertools
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import gpu_models as models
import torch

import fastrl
from fastrl.learner.losses import policy_gradient_loss
from fastrl.learner.plan import Workload

GIB = 1 << 30
LEARNING_RATE = 1e-6
Report = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """An answer ends at one of so many stop tokens that its mean length is about half of `max_tokens`."""

    shape: str
    lora_rank: int = 0
    gib: int | None = None  # the allocator is held to this much, as on a smaller card
    work: Workload = Workload(prompts=32, group_size=8, prompt_tokens=256, max_tokens=256)  # noqa: RUF009

    @property
    def vocab(self) -> int:
        return int(models.SHAPES[self.shape]["vocab_size"])

    @property
    def stops(self) -> list[int]:
        return list(range(round(1.6 * self.vocab / self.work.max_tokens)))

    def prompts(self, step: int) -> list[list[int]]:
        """They hold no stop token, which a peer would take for padding."""
        first, work = len(self.stops), self.work
        drawn = models.random_prompts(work.prompts, work.prompt_tokens, self.vocab - first, step)
        return [[first + token for token in prompt] for prompt in drawn]


TOY = Workload(prompts=2, group_size=4, prompt_tokens=8, max_tokens=6)
JOBS = {
    "toy": Job("toy", work=TOY),
    "toy-LoRA": Job("toy", lora_rank=2, work=TOY),
    "Qwen3-0.6B": Job("Qwen3-0.6B"),
    "Qwen3-1.7B": Job("Qwen3-1.7B"),
    "Qwen3-0.6B-in-24GiB": Job("Qwen3-0.6B", gib=24),
    "Qwen2.5-7B-LoRA-in-24GiB": Job("Qwen2.5-7B", lora_rank=16, gib=24),
    "Qwen2.5-3B-in-80GiB": Job("Qwen2.5-3B", gib=80),
}


def reward(answer: Sequence[int]) -> float:
    return fmean(token % 2 for token in answer)


def advantages_of(answers: Sequence[Sequence[int]], group: int) -> torch.Tensor:
    rewards = torch.tensor([reward(answer) for answer in answers]).view(-1, group)
    return (rewards - rewards.mean(1, keepdim=True)).flatten()


def summary(steps: list[Report]) -> Report:
    """The first step compiles kernels and allocates the optimiser's state, so it is left out of the means."""
    means = {key: fmean(step[key] for step in steps[1:]) for key in steps[0]}
    return means | {"first_seconds": steps[0]["seconds"], "steps": len(steps) - 1}


def play_fastrl(job: Job, device: str, limits: Report) -> Report:
    real, work = device == "cuda", job.work
    # Loaded weights lie on bfloat16's grid, and `from_pretrained` widens those that are trained.
    model = models.random_model(job.shape, device, torch.bfloat16)
    model, weights = model if job.lora_rank else model.float(), models.multiplied_weights(model)
    options = {"lora_rank": job.lora_rank, "workload": work, "memory": usable_bytes(job) if real else None}
    learner = fastrl.Learner(model, learning_rate=LEARNING_RATE, dtype="bfloat16", device=device, **options)
    plan = learner.plan

    def roll_out(step: int) -> list[Any]:
        sampling = {"n": work.group_size, "max_tokens": work.max_tokens, "stop_token_ids": job.stops}
        groups = learner.engine.generate(job.prompts(step), fastrl.SamplingParams(**sampling, seed=step))
        return list(itertools.chain(*groups))

    def update(episodes: list[Any]) -> Report:
        advantages = advantages_of([episode.token_ids for episode in episodes], work.group_size)
        metrics = learner.forward_backward(episodes, policy_gradient_loss, advantages=advantages)
        return metrics | learner.step()

    steps = []
    for step in range(4 if real else 2):
        start, episodes, middle = models.now(), roll_out(step), models.now()
        gap, end = update(episodes)["sampler_gap"], models.now()
        tokens = sum(len(episode.token_ids) for episode in episodes)
        times = {"seconds": end - start, "rollout_seconds": middle - start, "update_seconds": end - middle}
        steps.append(times | {"tokens": tokens, "sampler_gap": gap})
    report = summary(steps)

    # The least work: each decode step reads the weights, and the update multiplies each token of the tree.
    trained = report["tokens"] + work.prompts * work.prompt_tokens
    head = job.vocab * model.config.hidden_size
    flops = (4 if job.lora_rank else 6) * (trained * (weights - head) + report["tokens"] * head)
    cached = report["tokens"] * (work.prompt_tokens / work.group_size + work.max_tokens / 3)
    read = 2 * weights * work.max_tokens + cached * models.cache_bytes_a_token(model)
    graphs = getattr(learner.engine._core.runner, "graphs", None)
    return report | {
        "plan": str(plan),
        "planned_gib": plan.peak / GIB,
        "kept_to_plan": learner.plan == plan,
        "tokens_per_second": report["tokens"] / report["seconds"],
        "update_share_of_product_rate": flops / report["update_seconds"] / limits["flops"],
        "rollout_over_read": report["rollout_seconds"] * limits["bytes_per_second"] / read,
        "graphs": graphs and {"captures": graphs.captures, "shapes": len(graphs.captured)},
        "update_profile": models.profiled(lambda: update(episodes), device, kernels=24),
    }


def play_transformers(job: Job, device: str, limits: Report) -> Report:
    """`generate` on a bfloat16 copy, then float32 weights under autocast with a fused AdamW."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length, which takes far longer
    work, sampler = job.work, models.random_model(job.shape, device, torch.bfloat16)
    model = copy.deepcopy(sampler).float()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    settings = {"do_sample": True, "top_k": 0, "eos_token_id": job.stops, "pad_token_id": 0}
    steps = []
    for step in range(2):
        start = models.now()
        prompts = torch.tensor(job.prompts(step), device=device).repeat_interleave(work.group_size, 0)
        mask = torch.ones_like(prompts)
        ids = sampler.generate(prompts, attention_mask=mask, max_new_tokens=work.max_tokens, **settings)
        middle, answers = models.now(), ids[:, work.prompt_tokens :]
        lengths = ((answers >= len(job.stops)).sum(1) + 1).clamp(max=answers.shape[1]).cpu()
        cut = [answer[:length] for answer, length in zip(answers.tolist(), lengths, strict=True)]
        advantages = advantages_of(cut, work.group_size)
        # Rows of like lengths go together, so that little is padding; and causal attention needs no mask.
        for rows in lengths.argsort().split(16):
            width = int(lengths[rows].max())
            with torch.autocast(device, torch.bfloat16):
                inputs = ids[rows, : work.prompt_tokens + width - 1]
                logits = model(inputs, logits_to_keep=width, use_cache=False).logits
                losses = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), answers[rows, :width].flatten(), reduction="none"
                )
            weights = (torch.arange(width) < lengths[rows, None]) * advantages[rows, None] / lengths.sum()
            (losses * weights.flatten().to(device)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        sampler.load_state_dict(model.state_dict())
        end = models.now()
        times = {"seconds": end - start, "rollout_seconds": middle - start, "update_seconds": end - middle}
        steps.append(times | {"tokens": int(lengths.sum())})
    return summary(steps)


def play_trl(job: Job, device: str, limits: Report) -> Report:
    """GRPOTrainer in bfloat16, with vLLM in the same process if that is installed."""
    if not importlib.util.find_spec("trl"):
        return {"absent": "trl is not installed"}
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    work, times, with_vllm = job.work, list[float](), bool(importlib.util.find_spec("vllm"))

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(models.now())

        on_step_end = on_step_begin

    def score(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [reward(answer) for answer in completion_ids]

    with tempfile.TemporaryDirectory() as folder:
        models.random_model(job.shape, device, torch.bfloat16).save_pretrained(folder)
        models.numbers_tokenizer(job.vocab).save_pretrained(folder)
        sequences = work.prompts * work.group_size
        config = GRPOConfig(
            folder,
            max_steps=2,
            per_device_train_batch_size=min(16, sequences),
            gradient_accumulation_steps=max(1, sequences // 16),
            num_generations=work.group_size,
            max_completion_length=work.max_tokens,
            generation_kwargs={"stop_token_ids" if with_vllm else "eos_token_id": job.stops},
            learning_rate=LEARNING_RATE,
            **{"use_vllm": with_vllm, "vllm_mode": "colocate", "use_cpu": device == "cpu", "bf16": True},
            **{"gradient_checkpointing": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True},
        )
        prompts = [" ".join(map(str, ids)) for step in range(2) for ids in job.prompts(step)]
        GRPOTrainer(
            folder, score, config, Dataset.from_dict({"prompt": prompts}), callbacks=[Clock()]
        ).train()
    steps = [{"seconds": end - start} for start, end in zip(times[::2], times[1::2], strict=True)]
    return summary(steps) | {"with_vllm": with_vllm}


PLAYERS: dict[str, Callable[[Job, str, Report], Report]] = {
    "fastrl": play_fastrl,
    "transformers": play_transformers,
    "TRL": play_trl,
}


def usable_bytes(job: Job) -> int:
    """What is free, or would be on the job's card, where the driver and the context take about 1 GiB."""
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    return min(free, (job.gib - 1) * GIB) if job.gib else free


def results(device: str, names: Sequence[str], limits: Report) -> Iterator[tuple[str, Report]]:
    for name in names:
        player, job = PLAYERS[name.partition(":")[0]], JOBS[name.partition(":")[2]]
        if device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(usable_bytes(job) / torch.cuda.mem_get_info()[1])
            torch.cuda.reset_peak_memory_stats()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            report = player(job, device, limits)
        report["warnings"] = [str(x.message) for x in caught if str(x.message).startswith("fastrl:")]
        if device == "cuda":
            report["peak_gib"] = torch.cuda.max_memory_allocated() / GIB
            report["reserved_gib"] = torch.cuda.max_memory_reserved() / GIB
        yield name, report


def main(device: str, path: str, *names: str) -> None:
    record = models.Record(path)
    record["limits"] = models.limits(device)
    for name, report in results(device, names, record["limits"]):
        record[name] = report
    sys.exit("\n".join(text for report in record.values() for text in report.get("warnings", ())) or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
