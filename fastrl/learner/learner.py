"""The Learner: episodes and a loss go in, and new weights come out."""

import contextlib
import functools
import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastrl import limits
from fastrl.engine import Engine
from fastrl.learner import adapters, saving
from fastrl.learner.batch import Batch, Episode, MicroBatch, Together, joined
from fastrl.learner.footprint import Sizes
from fastrl.learner.malloc import keeping_freed_memory
from fastrl.learner.optimizer import Optimizer
from fastrl.learner.options import Options, sizes_of
from fastrl.learner.outputs import Outputs
from fastrl.learner.passes import ROUTING_COUNTS, Loss, Passes
from fastrl.learner.plan import free_memory
from fastrl.learner.policy import Policy
from fastrl.learner.sampler import Sampler
from fastrl.limits import is_out_of_memory
from fastrl.models import lora, multimodal
from fastrl.models.loading import (
    Model,
    Tokenizer,
    find_adapter,
    load_as_stored,
    load_model,
    load_tokenizer,
    with_adapter,
)
from fastrl.models.recompute import checkpoint_layers
from fastrl.ops import checks as check
from fastrl.parallel import Ranks, shard_files, sharding

T = TypeVar("T")


class Learner:
    """Trains a transformers model, or a peft model, in place and with dropout off. It takes `Options`.

    An episode is a `Completion` or a `Trajectory`. B counts the episodes of a call, and L the sampled tokens
    of the longest. Plain LoRA from peft runs natively. Other adapters run through peft, and cannot be
    sharded.

    Under torchrun every rank makes the same calls on its own episodes, and gradients and metrics are summed.
    `ranks` has `rank`, `size` and `gather(value)`. An error in a call is raised on all ranks, as is one
    inside `with ranks.together()`.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None = None,
        *,
        learning_rate: float = Options.learning_rate,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        lora_rank: int = 0,
        micro_batch_tokens: int | None = None,
        ranks: Ranks | None = None,
        _reload: Callable[[], Model] | None = None,
        **more: Any,
    ) -> None:
        named: Any = {"learning_rate": learning_rate, "dtype": dtype, "lora_rank": lora_rank}
        options = Options.of(**named, micro_batch_tokens=micro_batch_tokens, **more)
        self._peft = model if adapters.is_peft(model) else None
        model = adapters.from_peft(model) if self._peft else model
        if not hasattr(model, "get_input_embeddings"):
            raise TypeError(
                f"model must be a model from transformers or peft, not {type(model).__name__}; "
                "for a name or a folder use Learner.from_pretrained"
            )
        self.model = model = multimodal.text_model(model)
        self.tokenizer, self.ranks = tokenizer, _ranks(ranks, device, options)
        self.device, self._sizes = self.ranks.device, Sizes.of(model)
        self._options = options = options.settled(self._sizes, self.device)
        self.dtype = options.products(self.device)
        self.sharded, self.split_batches = options.fsdp, options.split_batches
        if self.sharded and self._peft and not lora.adapted(model):
            raise ValueError("fsdp takes a peft model only if its adapter is plain LoRA")

        limits.follow_quota()
        self.why_not_native = self._sizes.why_not_native  # why training goes through transformers, if it does
        held = sum(p.nbytes for p in model.parameters() if p.device == self.device)
        memory = min(self.ranks.gather(free_memory(self.device) + held))
        self.plan = options.plan(self._sizes, self.device, memory, self.ranks.size)

        if options.lora_rank:
            adapters.add_adapter(
                model, options.lora_rank, options.lora_alpha, options.lora_targets, options.seed
            )
        if not options.trainable:
            model.requires_grad_(False)
        self.has_adapter = bool(self._peft or lora.adapted(model))
        self._policy = Policy(model, self.ranks, options, _reload)
        self.has_reference = self._policy.has_reference
        # A checkpoint holds neither frozen weights nor the reference, so those must load as they did before.
        reloaded = options.reference or self.has_adapter or not options.trainable
        self.origin = self._policy.fingerprint if reloaded else None
        if self.plan.activation_checkpointing:
            checkpoint_layers(model)
        self._optimizer = Optimizer(self._policy.trained(), self._policy.head_parameters, self.ranks, options)
        self._optimizer.after_outside_step(_weakly(self._weights_changed))
        self._passes = Passes(self._policy, self.plan.micro_batch_tokens)
        self._sampler: Sampler | None = None
        self._pending: list[tuple[Batch, Loss, float]] = []  # the calls whose gradient waits for a step
        if self.device.type == "cpu":
            tuning = contextlib.ExitStack()
            tuning.enter_context(keeping_freed_memory())
            weakref.finalize(self, tuning.close)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        tokenizer: Tokenizer | None = None,
        *,
        device: str | torch.device = "auto",
        ranks: Ranks | None = None,
        **options: Any,
    ) -> "Learner":
        """Loads a model and its tokenizer, or a peft adapter and its base, to continue that adapter.

        A job that cannot fit is refused before any weights are read.
        """
        checked = Options.of(**options)
        ranks = _ranks(ranks, device, checked)
        with ranks.together():
            memory = min(ranks.gather(free_memory(ranks.device)))
            if adapter := find_adapter(name_or_folder):
                checked.require_agreement(adapter)
                options |= {"lora_rank": 0}
            try:
                sizes = sizes_of(name_or_folder)
            except OSError:  # loading says best what is wrong with it
                as_stored = False
            else:
                checked.plan(sizes, ranks.device, memory, ranks.size)
                as_stored = checked.keeps_stored_precision(sizes, ranks.device)
            in_full = checked.trainable and not (checked.lora_rank or adapter)
            base = adapter.base if adapter else name_or_folder
            # The policy narrows a base once it has its fingerprint, which then holds in any precision.
            wide = in_full or checked.products(ranks.device) == torch.float32
            load = functools.partial(load_model, base, torch.float32 if wide else "auto")
            if as_stored and not in_full:
                load = functools.partial(load_as_stored, base)
            model = with_adapter(adapter, load()) if adapter else load()
            tokenizer = load_tokenizer(name_or_folder) if tokenizer is None else tokenizer
        options |= {"memory": checked.memory or memory}
        return cls(model, tokenizer, ranks=ranks, _reload=None if adapter else load, **options)

    @property
    def engine(self) -> Engine:
        """An engine that always samples from the present weights. It is made on first use."""
        self._notice_changes(thoroughly=False)
        if self._sampler is None:
            options = {"cache_bytes": self.plan.cache_bytes or None} | self._options.for_engine(self.device)
            self._sampler = Sampler(self._policy, self.tokenizer, self.plan, **options)
            self._sampler.engine.before_work = _weakly(self._notice_changes, thoroughly=False)
        return self._sampler.engine

    def forward_backward(
        self,
        episodes: Iterable[Episode],
        loss: Loss,
        *,
        together: Together = None,
        active: Any = None,
        **columns: Any,
    ) -> dict[str, float]:
        """Adds the gradient of `loss(out, **columns)`, summed over micro-batches, and returns its metrics.

        A column is a tensor of [B] or [B, L], cut to each micro-batch. `together` keeps every so many
        episodes, or sets of the given sizes, in one micro-batch. Episodes for which `active` is false are
        not computed. If the loss raises an error, all of the gradient since the last step is dropped.
        """
        if not self._optimizer.parameters:
            raise ValueError(
                "none of the model's parameters requires a gradient, so there is nothing to train"
            )
        with self.ranks.together(), torch.inference_mode(False), torch.enable_grad():
            batch = Batch(episodes, self.ranks, self.split_batches, together, active, columns)
            self._notice_changes()
            if all(p.grad is None for p in self._optimizer.parameters.values()):
                self._pending = []  # the caller may have cleared the gradient without the learner
            try:
                sums = self._fitted(lambda: self._backward(batch, loss), self._repeat_pending)
                self._pending.append((batch, loss, sums["loss"]))
                return self._summed(sums)
            except BaseException:
                self.zero_grad()
                raise

    def step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Clips the gradient, updates the weights, and clears it. A gradient that is not finite is skipped.

        `learning_rate` holds for this step only, and the rate of a head is scaled in proportion.
        """
        if learning_rate is not None:
            check.number("learning_rate", learning_rate, 0, 1e30)
        optimizer = self._optimizer
        try:
            with self.ranks.together():
                norm = optimizer.reduce()
                self._fitted(optimizer.allocate)
            applied = norm is not None and optimizer.apply(norm, learning_rate)
            if self._sampler:
                self._sampler.make_room()
        finally:
            self.zero_grad()
        if applied:
            self._weights_changed()
        elif self._sampler:
            self._sampler.drop_kept()
        rate = optimizer.adam.param_groups[0]["lr"] if learning_rate is None else learning_rate
        return {"grad_norm": 0.0 if norm is None else norm.item(), "learning_rate": rate}

    def zero_grad(self) -> None:
        """Drops the gradient that has been added since the last step."""
        self._pending = []
        self._optimizer.adam.zero_grad()

    def logprobs(self, episodes: Iterable[Episode], *, reference: bool = False) -> Tensor:
        """Returns [B, L] log-probabilities on the CPU, with no gradient and 0 past the last action."""
        episodes = list(episodes)
        results = self.forward(episodes, lambda out: [out.logp], reference=reference)
        return results[0] if results else torch.zeros(len(episodes), 0)

    @torch.no_grad()
    def forward(
        self,
        episodes: Iterable[Episode],
        read: Callable[[Outputs], Sequence[Tensor]],
        *,
        reference: bool = False,
        together: Together = None,
    ) -> list[Tensor]:
        """Calls `read(out)` on each micro-batch with no gradient, and joins what it returns on the CPU.

        Each of its tensors is [b] or [b, n, ...], and becomes [B] or, padded with zeros, [B, max n, ...].
        The list is empty if no episode has an action.
        """

        def collect() -> list[tuple[list[int], list[Tensor]]]:
            parts = []

            def visit(part: MicroBatch, out: Outputs) -> None:
                tensors = read(out)
                if isinstance(tensors, Tensor) or any(x.shape[:1] != out.rows.shape for x in tensors):
                    raise ValueError("read must return a list of tensors, each with a row for each episode")
                parts.append((part.packed.members, [x.cpu() for x in tensors]))

            self._passes.run(batch, visit, reference)
            return parts

        with self.ranks.together():
            if reference:
                self._policy.require_reference()
            batch = Batch(episodes, self.ranks, self.split_batches, together)
            self._make_room()
            parts = self._fitted(collect)
            if self.split_batches:
                parts = [part for theirs in self.ranks.gather(parts) for part in theirs]
        return joined(parts, len(batch.episodes))

    @torch.no_grad()
    def evaluate(
        self,
        episodes: Iterable[Episode],
        loss: Loss,
        *,
        together: Together = None,
        active: Any = None,
        **columns: Any,
    ) -> dict[str, float]:
        """Returns the loss and the metrics that `forward_backward` would, and computes no gradient."""
        with self.ranks.together():
            batch = Batch(episodes, self.ranks, self.split_batches, together, active, columns)
            self._make_room()
            return self._summed(self._fitted(lambda: self._passes.sums(batch, loss)))

    @contextlib.contextmanager
    def sampling_from_reference(self) -> Iterator[None]:
        """Has the engine sample from the starting weights inside the block."""
        self._policy.require_reference()
        self.engine  # noqa: B018
        assert self._sampler is not None
        with self._sampler.following_reference():
            yield

    def keeping_nothing(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds sampling that will not be trained on, so that it takes none of `kept_bytes`."""
        if self.plan.kept_bytes:
            self.engine  # noqa: B018
        return self._sampler.keeping_nothing() if self._sampler else contextlib.nullcontext()

    def save(
        self, folder: str | os.PathLike[str], *, merge: bool = False, dtype: str | torch.dtype | None = None
    ) -> None:
        """Writes a folder that transformers loads, or with LoRA an adapter that peft loads, unless `merge`.

        A whole model is float32 unless `dtype` says otherwise. Only rank 0 writes; under FSDP all must call.
        """
        stored = None if dtype is None else Options(dtype=dtype).products(torch.device("cpu"))
        saving.save(self._policy, self.tokenizer, self._peft, Path(folder).expanduser(), merge, stored)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the trained weights and the optimiser's state, not copied. Under FSDP they are shards."""
        return self._optimizer.state_dict()

    @torch.no_grad()
    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes whole tensors under the keys of `state_dict`, one at a time, and ignores any other keys."""
        keys = {multimodal.text_name(self.model, key): key for key in tensors}
        with self._loading(keys) as own:
            for key, tensor in own.items():
                stored = tensors[keys[key]]
                if stored.shape != tensor.shape and not stored.numel() == tensor.numel() == 1:
                    raise ValueError(f"{key} has shape {list(stored.shape)}, not {list(tensor.shape)}")
                sharding.fill(tensor, stored.view(tensor.shape))

    def save_shards(self, folder: str | os.PathLike[str]) -> dict[str, int]:
        """Writes `state_dict()` from all ranks at once, a part each, and returns the files' checksums."""
        with self.ranks.together():
            self.ranks.gather(None)  # the writing has collectives of its own
            parts = self.ranks.gather(shard_files.write(Path(folder), self.state_dict()))
        return {name: checksum for part in parts for name, checksum in part.items()}

    @torch.no_grad()
    def load_shards(self, folder: str | os.PathLike[str]) -> None:
        """Reads what `save_shards` wrote, on any number of ranks."""
        with self._loading(shard_files.names(Path(folder))) as own:
            shard_files.read(Path(folder), own)

    def trained_weights(self) -> dict[str, Tensor]:
        """Returns the model's trained weights by name, each whole. Under FSDP all ranks must call it."""
        with self._policy.lockstep():
            return {name: sharding.whole(p) for name, p in self.model.named_parameters() if p.requires_grad}

    @property
    def temperature(self) -> float:
        """The temperature of all log-probs and entropies. It should be the one that sampling uses."""
        return self._policy.temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._policy.temperature = check.number("temperature", value, 0, above=True)

    @property
    def optimizer(self) -> torch.optim.AdamW:
        return self._optimizer.adam

    @property
    def updates(self) -> int:
        """How many steps have changed the weights since this learner was made."""
        return self._optimizer.updates

    @property
    def skipped(self) -> int:
        """How many steps were skipped, because their gradient was not finite."""
        return self._optimizer.skipped

    @property
    def skipped_in_a_row(self) -> int:
        return self._optimizer.skipped_in_a_row

    def _backward(self, batch: Batch, loss: Loss) -> dict[str, float]:
        if self._sampler and not batch.empty:
            self._sampler.stand_aside()
        sums = self._passes.sums(batch, loss)
        for parameter in self._optimizer.parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:  # a tied embedding, with no logp read
                parameter.grad = parameter.grad.to_dense()
        return sums

    def _summed(self, sums: dict[str, float]) -> dict[str, float]:
        parts = self.ranks.gather(sums)
        total = {name: sum(part.get(name, 0) for part in parts) for own in parts for name in own}
        differing, known = (total.pop(name, 0) for name in ROUTING_COUNTS)
        if differing > known / 2 and self._policy.replays:
            warnings.warn(
                "fastrl: most of the routing that is replayed differs from the model's own. If another model "
                "sampled these episodes, or their tokens were edited, pass replay_routing=False",
                RuntimeWarning,
                stacklevel=3,
            )
        return total | {"routing_mismatch": differing / known} if known else total

    def _notice_changes(self, thoroughly: bool = True) -> None:
        if self._policy.changes.found(thoroughly):
            self._weights_changed()

    def _make_room(self) -> None:
        self._notice_changes()
        if self._sampler:
            self._sampler.release()

    def _weights_changed(self) -> None:
        self._policy.refresh()
        if self._sampler:
            self._sampler.follow()
            self._sampler.engine.version += 1

    @contextlib.contextmanager
    def _loading(self, stored: Iterable[str]) -> Iterator[dict[str, Tensor]]:
        with self.ranks.together():
            self.zero_grad()
            yield self._optimizer.room_for({*stored})
        self._weights_changed()

    def _fitted(self, work: Callable[[], T], prepare: Callable[[], None] = lambda: None) -> T:
        """Runs `work`, and when memory runs out, `prepare` and `work` again under a smaller plan."""
        again = False
        while True:
            try:
                if again:
                    prepare()
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self.sharded:  # the others are inside a collective, and cannot be told to start again
                    advice = f"lower micro_batch_tokens from {self._passes.budget}, or use more ranks"
                    error.add_note(f"Memory ran out, and a sharded pass cannot be tried again: {advice}.")
                    raise
                if not (change := self._shrink()):
                    raise
            again = True  # only now are the tensors of the failed pass freed
            warnings.warn(f"fastrl: out of memory; going on with {change}", RuntimeWarning, stacklevel=3)

    def _shrink(self) -> str | None:
        """Changes the plan, and says how. Returns None if nothing is left to give up."""
        part, self._passes.latest = self._passes.latest, None
        stretched = part and part.divisible and len(part.packed.tokens) > self._passes.budget
        if part and self._passes.stretch and (stretched or part.packed.trunk):
            self._passes.stretch = False
            return "groups that are split where they exceed a micro-batch"
        if part and part.divisible:
            self._passes.budget = max(1, min(len(part.packed.tokens), self._passes.budget) // 2)
            self.plan = replace(self.plan, micro_batch_tokens=self._passes.budget)
            return f"micro-batches of {self._passes.budget} tokens"
        if self._sampler and self._sampler.keep_cache:
            self.plan, self._sampler.keep_cache = replace(self.plan, keep_cache=False), False
            self._sampler.release()
            return "the engine's cache freed for training"
        may = self._sizes.checkpoints and self._options.activation_checkpointing is None
        if part and may and torch.is_grad_enabled() and not self.plan.activation_checkpointing:
            checkpoint_layers(self.model)
            self._passes.stretch = False
            self.plan = replace(self.plan, activation_checkpointing=True)
            return "activation checkpointing"
        return None

    def _repeat_pending(self) -> None:
        """A backward pass that failed has added a part of its gradient, so the whole sum is made again."""
        self._optimizer.adam.zero_grad()
        tolerance = 1e-3 if self.dtype == torch.float32 else 5e-2
        for batch, loss, before in self._pending:
            if not math.isclose(self._backward(batch, loss)["loss"], before, rel_tol=tolerance, abs_tol=1e-5):
                raise RuntimeError(
                    "memory ran out, and an earlier forward_backward of this step gave another loss when it "
                    "was repeated: make this step's calls again"
                )


def _weakly(method: Callable[..., None], **arguments: Any) -> Callable[[], None]:
    """Returns a callback that does not keep the learner, and all of its memory, alive."""
    reference = weakref.WeakMethod(method)
    return lambda: alive(**arguments) if (alive := reference()) else None


def _ranks(given: Ranks | None, device: str | torch.device, options: Options) -> Ranks:
    ranks = given or Ranks.join(device)
    if options.fsdp and ranks.size == 1:
        raise ValueError(
            "fsdp shards the model over several processes, but there is one: start it with torchrun"
        )
    return ranks
