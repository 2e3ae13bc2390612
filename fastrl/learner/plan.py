"""The memory plan: from free memory to the micro-batch, activation checkpointing and the engine's cache."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fastrl import limits
from fastrl.learner.footprint import MIB, Footprint, Sizes
from fastrl.models import lora
from fastrl.models.pass_memory import BESIDE_A_PROMPT
from fastrl.ops import checks as check

GIB = 1 << 30
# The largest micro-batch that is worth its memory, and the smallest that is faster than checkpointing.
GPU_TOKENS, CPU_TOKENS = (8192, 2048), (1024, 256)
LONG_PROMPT = 32768  # tokens that the cache is to hold if it can, in case the workload was understated
TEMPLATE_TOKENS = 256  # that a chat template and its tools may add to a prompt
MOST_CPU_CACHE = 16 * GIB


class DoesNotFit(ValueError):
    """No plan fits the device's memory."""


@dataclass(frozen=True)
class Workload:
    """One step's episodes on one rank. `max_tokens` counts all that follows the prompt, over all turns.

    With `prompts=0` nothing is sampled, and the two lengths only describe the longest example.
    """

    prompts: int = 16
    group_size: int = 8
    prompt_tokens: int = 512
    max_tokens: int = 512

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            check.number(name, value, 0)


@dataclass(frozen=True)
class Plan:
    """What the learner will do with a device's memory. All sizes are in bytes."""

    device: str
    memory: int  # that was free
    micro_batch_tokens: int
    activation_checkpointing: bool
    cache_bytes: int
    keep_cache: bool  # whether the cache stays allocated during training
    training: Mapping[str, int]  # the parts of the peak of a backward pass
    sampling: Mapping[str, int]  # the parts of the peak of a rollout
    kept_bytes: int = 0  # of what the engine computes, for the training pass to start from

    @property
    def peak(self) -> int:
        return max(sum(self.training.values()), sum(self.sampling.values()))

    @property
    def parts(self) -> str:
        """The larger parts of the peak, in GiB."""
        parts = max(self.training, self.sampling, key=lambda parts: sum(parts.values()))
        return ", ".join(f"{name} {_gib(size)}" for name, size in parts.items() if 200 * size > self.peak)

    def __str__(self) -> str:
        choices = [f"micro-batches of {self.micro_batch_tokens} tokens"]
        choices += ["activation checkpointing"] * self.activation_checkpointing
        if self.cache_bytes:
            freed = "" if self.keep_cache else ", freed for training"
            choices.append(f"a cache of up to {_gib(self.cache_bytes)} GiB{freed}")
        if self.kept_bytes:
            choices.append(f"up to {_gib(self.kept_bytes)} GiB of activations kept from sampling")
        size = f"an estimated {_gib(self.peak)} of {_gib(self.memory)} GiB on {self.device}"
        return f"memory: {size} ({self.parts})\nplan: {'; '.join(choices)}"


def free_memory(device: torch.device) -> int:
    """Returns the bytes that this rank may still allocate on its device."""
    if device.type != "cuda":
        return limits.available_memory() // _ranks_here()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def with_adapter(sizes: Sizes, rank: int, targets: Sequence[str] = ()) -> Sizes:
    """Returns the sizes that a model will have once it is frozen and given an adapter."""
    chosen = (n for name, key, n in sizes.widths if not targets or lora.answers_to(name, key, targets))
    return replace(sizes, trained=0, adapter=rank * sum(chosen), rank=rank)


@dataclass(frozen=True)
class Planner:
    """A setting of None is the planner's to choose. `micro_batch_tokens` is a ceiling."""

    footprint: Footprint
    device: str
    memory: int
    workload: Workload | None = None
    micro_batch_tokens: int | None = None
    activation_checkpointing: bool | None = None
    cache_bytes: int | None = None
    kept_bytes: int | None = None

    def plan(self) -> Plan:
        """Returns the fastest plan that fits, or raises an error that says what would."""
        if plan := self._best():
            return plan
        least = self.smallest()
        ways = [*self._alternatives(), self._enough_memory]
        raise DoesNotFit(
            f"this job needs an estimated {_gib(least.peak)} GiB ({least.parts}) and room to spare, but "
            f"{self.device} has {_gib(self.memory)} GiB free. It would fit with {'; or with '.join(ways)}"
        )

    def smallest(self) -> Plan:
        return min(self._candidates(), key=lambda plan: plan.peak)

    @property
    def _enough_memory(self) -> str:
        return f"{_gib((self.smallest().peak + self._reserve) / self._share)} GiB of free memory"

    @property
    def _share(self) -> float:
        """An allocator cannot fill all of its memory."""
        return 0.94 if self.footprint.on_gpu else 0.97

    @property
    def _reserve(self) -> int:
        """For the workspaces of cuBLAS and NCCL, for kernels and for graphs."""
        return 512 * MIB * self.footprint.on_gpu

    @property
    def _usable(self) -> int:
        return int(self._share * self.memory) - self._reserve

    def _best(self) -> Plan | None:
        return next((plan for plan in self._candidates() if plan.peak <= self._usable), None)

    def _candidates(self) -> Iterator[Plan]:
        """Yields the fastest plans first. A cache that stays is preferred, as its graphs stay valid."""
        most, efficient = GPU_TOKENS if self.footprint.on_gpu else CPU_TOKENS
        sizes = [self.micro_batch_tokens or most]
        while sizes[-1] // 2 >= max(self._longest, 64):
            sizes.append(sizes[-1] // 2)
        large = [size for size in sizes if size >= efficient] or sizes[:1]
        small = [size for size in sizes if size not in large] + [min(sizes[-1], self._longest)]
        modes = [False, True] if self.footprint.sizes.checkpoints else [False]
        modes = modes if self.activation_checkpointing is None else [self.activation_checkpointing]
        keeping = self.footprint.on_gpu and self.footprint.sizes.native and not self.footprint.foreign_dtype
        for choices in (large, small):
            for checkpointing in modes:
                for keep_cache in [True, False] if keeping else [False]:
                    yield from (self._plan(tokens, checkpointing, keep_cache) for tokens in choices)

    @property
    def _work(self) -> Workload:
        return self.workload or Workload()

    @property
    def _longest(self) -> int:
        work = self._work
        return max(1, min(work.prompt_tokens + work.max_tokens, self.footprint.sizes.context))

    def _plan(self, budget: int, checkpointing: bool, keep_cache: bool) -> Plan:
        footprint, work = self.footprint, self._work
        grouped = checkpointing and footprint.sizes.native and work.group_size > 1
        tokens = max(budget, int(self._longest * (BESIDE_A_PROMPT if grouped else 1)))
        if work.prompts:
            tokens = min(tokens, work.prompts * work.group_size * self._longest)
        state = footprint.state()
        training = state | {
            "gradients": footprint.gradients(),
            "copies of weights": footprint.pass_weights(),
            "activations": footprint.activations(tokens, checkpointing),
        }
        group = work.prompt_tokens + work.group_size * work.max_tokens
        if budget > 1 and group > max(budget, self._longest):
            training["activations"] += footprint.trunk(min(work.prompt_tokens, self._longest))
        # Another trainer may sample while it holds gradients, and on a CPU their memory stays backed.
        if footprint.foreign_dtype or (footprint.shares and not footprint.on_gpu):
            state["gradients"] = training["gradients"]
        room = self._usable - sum((training if keep_cache else state).values())
        cache, used = self._cache(room, keep_cache)
        sampling = state | {"cache": used}
        spare = self._usable - sum(training.values()) - used
        if kept := self._kept(spare):
            training["kept activations"] = sampling["kept activations"] = kept
            keep_cache |= kept <= spare  # fresh pages would slow every rollout
        training["cache"] = used * keep_cache
        choices = (budget, checkpointing, cache, keep_cache)
        return Plan(self.device, self.memory, *choices, training, sampling, kept)

    def _kept(self, spare: int) -> int:
        """Returns enough for one rollout, or half of what would be spare if nothing else ran.

        What is kept decides the rounding, so the same command must keep the same amount every time. Only
        when other programs hold much of the memory does it follow what is free.
        """
        (per_token, per_action), work = self.footprint.kept_bytes_per_token(), self._work
        actions = work.prompts * work.group_size * work.max_tokens
        needed = (
            per_token * (work.prompts * (work.prompt_tokens + TEMPLATE_TOKENS) + actions)
            + per_action * actions
        )
        if self.kept_bytes is not None:
            return self.kept_bytes if per_token else 0
        idle = max(self.memory, limits.total_memory() // _ranks_here())
        spare_when_idle = spare + int(self._share * idle) - int(self._share * self.memory)
        return max(0, min(needed, spare_when_idle // 2, spare * 3 // 4))

    def _cache(self, room: int, keep_cache: bool) -> tuple[int, int]:
        """Returns the cache's budget, and how much of it is backed by memory."""
        footprint, work = self.footprint, self._work
        if footprint.engine_dtype is None:
            return 0, 0
        context = footprint.sizes.context
        running = min(work.prompts * work.group_size, footprint.max_batch)
        prompts = -(-running // max(1, work.group_size))
        most = footprint.cache(0, footprint.max_batch, 0, context).budget
        least = footprint.cache(0, 1, 0, self._longest).budget
        rollout = footprint.cache(prompts, running, work.prompt_tokens, work.max_tokens)
        needed = max(least, min(rollout.budget, most))
        if self.cache_bytes is not None:
            budget = self.cache_bytes
        elif not footprint.on_gpu:  # only the pages in use are backed, so a generous budget costs nothing
            budget = max(least, min(room, max(needed, min(limits.total_memory() // 4, MOST_CPU_CACHE))))
        else:
            wanted = max(needed, footprint.cache(0, 1, 0, min(context, LONG_PROMPT)).budget)
            wanted = wanted if self.workload else max(wanted, room // 2)
            budget = max(needed if keep_cache else least, min(wanted, room))
        if footprint.on_gpu and footprint.sizes.native:
            return budget, min(budget, most)
        return budget, min(budget, max(least, min(rollout.used, most)))

    def _alternatives(self) -> Iterator[str]:
        footprint, sizes = self.footprint, self.footprint.sizes
        changes = {
            "activation checkpointing": replace(self, activation_checkpointing=None),
            "a smaller cache (leave out --cache-gib)": replace(self, cache_bytes=None),
            "fewer kept activations (leave out --kept-gib)": replace(self, kept_bytes=None),
            "no reference (--kl-coef 0)": replace(self, footprint=replace(footprint, reference=False)),
        }
        if sizes.trained:
            adapted = replace(footprint, sizes=with_adapter(sizes, 16))
            changes["LoRA (--lora-rank 16)"] = replace(self, footprint=adapted)
        narrow = replace(
            footprint,
            dtype=torch.bfloat16,
            engine_dtype=footprint.engine_dtype and torch.bfloat16,
            sizes=with_adapter(sizes, 16) if sizes.trained else sizes,
        )
        ways = [name for name, planner in changes.items() if planner._best()]
        if not ways and narrow != footprint:
            flags = f"{'--lora-rank 16 ' * bool(sizes.trained)}--train-dtype bfloat16 --dtype bfloat16"
            least = replace(self, footprint=narrow)
            ways = [flags if least._best() else f"{flags} and {least._enough_memory}"]
        yield from ways
        work = self._work
        for shift in range(1, work.max_tokens.bit_length() - 4):
            if replace(self, workload=replace(work, max_tokens=work.max_tokens >> shift))._best():
                yield f"at most {work.max_tokens >> shift} tokens after each prompt"
                break
        for shards in (footprint.shards << shift for shift in range(1, 9)):
            if replace(self, footprint=replace(footprint, shards=shards))._best():
                yield f"--fsdp on {shards} such {'GPUs' if footprint.on_gpu else 'machines'}"
                break


def _ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _gib(size: float) -> str:
    return f"{size / GIB:.{1 if size >= GIB else 2}f}"
