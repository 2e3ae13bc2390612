"""The keyword arguments of a Learner, checked, and the plan that follows from them."""

import difflib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch

from fastrl.engine.building import resolve_dtype
from fastrl.learner.footprint import Footprint, Sizes
from fastrl.learner.plan import Plan, Planner, Workload, with_adapter
from fastrl.models import multimodal
from fastrl.models.loading import explained, find_adapter, load_config
from fastrl.models.stored_adapter import StoredAdapter
from fastrl.ops import backends
from fastrl.ops import checks as check

ENGINE_OPTIONS = ("dtype", "cache_bytes", "max_batch")
LEAST_BFLOAT16_WIDTH = 512  # in a narrower model the products are too small a part of a step
TIMED_INSTRUCTIONS = ("AMX", "AVX-512 BF16")  # those with which training has been measured to be faster


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of a `Learner`. Those with no text of their own mean what a run's settings do."""

    learning_rate: float = 3e-6
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    dtype: str | torch.dtype = "auto"
    """The matrix products run in float32 or bfloat16. Trained weights are float32 in either."""
    temperature: float = 1.0
    """All log-probs and entropies are taken at this temperature, which should be the sampler's."""
    trainable: bool = True
    """If it is false the learner only scores, as a teacher does."""
    lora_rank: int = 0
    lora_alpha: float = 32.0
    lora_targets: Sequence[str] = ()
    seed: int = 0
    value_head: bool = False
    """A critic is added on the same body, for `out.values`."""
    head_learning_rate: float | None = None
    """A value head or a classifier's head has this rate; by default, `learning_rate`."""
    reference: bool | None = None
    """True keeps the starting weights on the device, and False keeps none. With None they are loaded when
    they are first read. With a new adapter they cost nothing."""
    micro_batch_tokens: int | None = None
    activation_checkpointing: bool | None = None
    kept_bytes: int | None = None
    """On a CPU, sampling keeps at most this many bytes of activations for the update."""
    memory: int | None = None
    """The plan is made for this many bytes, in place of those that are free."""
    workload: Workload | None = None
    """The plan is made for a rollout of this size."""
    engine_options: Mapping[str, Any] | None = None
    """The engine gets this `dtype`, `max_batch` and `cache_bytes`."""
    replay_routing: bool = True
    fsdp: bool = False
    """The model is sharded over the ranks, all of which must then make the first use of `engine`."""
    split_batches: bool = False
    """Every rank passes the whole batch, and the learner takes its share by whole groups."""

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay", "lora_rank"):
            check.number(name, getattr(self, name), 0, 1e30)
        for name in ("max_grad_norm", "temperature", "lora_alpha"):
            check.number(name, getattr(self, name), 0, above=True)
        for name, least in {
            "head_learning_rate": 0,
            "micro_batch_tokens": 1,
            "memory": 1,
            "kept_bytes": 0,
        }.items():
            if getattr(self, name) is not None:
                check.number(name, getattr(self, name), least, 1e30)
        for name in ("lora_rank", "micro_batch_tokens"):
            if not isinstance(value := getattr(self, name), Integral | None):
                raise TypeError(f"{name} must be a whole number, not {value!r}")
        if str(self.dtype).removeprefix("torch.") not in ("auto", "float32", "bfloat16"):
            raise ValueError(f"dtype must be auto, float32 or bfloat16, not {self.dtype!r}")
        if unknown := sorted({*(self.engine_options or ())} - {*ENGINE_OPTIONS}):
            raise ValueError(f"engine_options takes {', '.join(ENGINE_OPTIONS)}; not {unknown[0]!r}")
        if isinstance(self.lora_targets, str):
            object.__setattr__(self, "lora_targets", self.lora_targets.replace(",", " ").split())
        if self.lora_targets and not self.lora_rank:
            raise ValueError("lora_targets needs a lora_rank above 0")
        if not self.trainable and (self.lora_rank or self.value_head):
            raise ValueError("trainable=False leaves nothing to learn, so it takes no adapter or value head")

    @classmethod
    def of(cls, **options: Any) -> "Options":
        """Makes the options from a Learner's keywords, and names the likely meaning of an unknown one."""
        for name in options.keys() - cls.__dataclass_fields__:
            similar = difflib.get_close_matches(
                {"lr": "learning_rate"}.get(name, name), cls.__dataclass_fields__, 1
            )
            raise TypeError(
                f"a Learner has no option {name!r}" + "".join(f"; did you mean {x}?" for x in similar)
            )
        return cls(**options)

    def require_agreement(self, adapter: StoredAdapter) -> None:
        """An adapter that is continued keeps its own shape, which the options may repeat."""
        same_alpha = self.lora_alpha in (Options.lora_alpha, adapter.alpha)
        if self.lora_rank not in (0, adapter.rank) or not same_alpha or self.lora_targets:
            raise ValueError(
                f"{adapter.name} is an adapter of rank {adapter.rank} and alpha {adapter.alpha:g}, and is "
                "continued as it is: leave out lora_rank, lora_alpha and lora_targets"
            )

    def settled(self, sizes: Sizes, device: torch.device) -> "Options":
        """Turns auto into bfloat16 on a CPU where that is faster. It never rounds a frozen weight."""
        if device.type != "cpu" or backends.obstacle("cpu", "cpu"):
            return self
        # An engine with no dtype of its own has the learner's, and so reads the same weights.
        engine = {name: value for name, value in (self.engine_options or {}).items() if value != "auto"}
        frozen = self.lora_rank or not self.trainable or sizes.trained < sizes.parameters
        faster = (
            self.dtype == "auto"
            and _resolved(engine.get("dtype") or "bfloat16", device) == torch.bfloat16
            and (sizes.spec and not sizes.spec.has_experts and sizes.generates and not self.fsdp)
            and sizes.hidden >= LEAST_BFLOAT16_WIDTH
            and (sizes.in_bfloat16 or not frozen)
            and backends.kernels("cpu").active.bfloat16_instructions() in TIMED_INSTRUCTIONS
        )
        return replace(self, dtype="bfloat16" if faster else self.dtype, engine_options=engine)

    def products(self, device: torch.device) -> torch.dtype:
        """Returns the dtype of the products in training."""
        return _resolved(self.dtype, device)

    def keeps_stored_precision(self, sizes: Sizes, device: torch.device) -> bool:
        """Whether frozen weights in half precision stay so, beside products in float32."""
        plain = sizes.native and sizes.generates and not self.fsdp
        return plain and device.type == "cpu" and self.products(device) == torch.float32

    def for_engine(self, device: torch.device) -> dict[str, Any]:
        given = {name: value for name, value in (self.engine_options or {}).items() if value is not None}
        return {"max_batch": 256} | given | {"dtype": _resolved(given.get("dtype", self.dtype), device)}

    def plan(self, sizes: Sizes, device: torch.device, memory: int, ranks: int = 1) -> Plan:
        """Plans for a model of these sizes, which has no new adapter yet, in `memory` free bytes."""
        if (settled := self.settled(sizes, device)) != self:
            return settled.plan(sizes, device, memory, ranks)
        if self.lora_rank and not sizes.adapter:
            sizes = with_adapter(sizes, self.lora_rank, self.lora_targets)
        if not self.trainable:
            sizes = replace(sizes, trained=0, adapter=0)
        engine = self.for_engine(device)
        samples = self.workload.prompts > 0 if self.workload else self.trainable
        footprint = Footprint(
            sizes,
            on_gpu=device.type == "cuda",
            dtype=self.products(device),
            engine_dtype=engine["dtype"] if samples and sizes.generates else None,
            max_batch=engine["max_batch"],
            reference=bool(self.reference),
            shards=ranks if self.fsdp else 1,
        )
        choices = (
            self.micro_batch_tokens,
            self.activation_checkpointing,
            engine.get("cache_bytes"),
            self.kept_bytes,
        )
        return Planner(footprint, str(device), self.memory or memory, self.workload, *choices).plan()


def sizes_of(name: str | os.PathLike[str], classifier: bool = False) -> Sizes:
    """Reads a model's config and no weights. With `classifier`, it is sized as a reward model."""
    from transformers import AutoModelForSequenceClassification

    config = load_config(name)
    kind = multimodal.auto_class(config)
    if classifier:
        kind, config.num_labels = AutoModelForSequenceClassification, 1
    with explained("model", os.path.expanduser(name)), torch.device("meta"):
        sizes = Sizes.of(multimodal.text_model(kind.from_config(config, trust_remote_code=False)))
    if adapter := find_adapter(name):
        return replace(
            sizes, trained=0, adapter=sum(map(math.prod, adapter.shapes.values())), rank=adapter.rank
        )
    return sizes


def _resolved(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    if dtype == "auto" and device.type == "cuda" and not torch.cuda.is_available():
        return torch.bfloat16  # a plan for a GPU that is not here
    return resolve_dtype(dtype, device)
