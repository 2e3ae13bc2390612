"""LoRA: each chosen matrix W is frozen and acts as W + scale * B A.

A and B are two more parameters of the module that has W, so the model keeps its classes and weight names.
A stack of experts has an A and a B for each expert, stored together as peft stores them.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module, Parameter, functional

from fastrl.models.families import why_not_native

PARTS = A, B = "lora_A", "lora_B"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # peft refuses their out_proj


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight, or a stack of experts: what can have an adapter."""

    module: Any
    key: str = "weight"

    @property
    def a(self) -> Parameter:
        return self.module.get_parameter(parts_of(self.key)[0])

    @property
    def b(self) -> Parameter:
        return self.module.get_parameter(parts_of(self.key)[1])

    @property
    def scale(self) -> float:
        return float(self.module.lora_scales[self.key])

    @property
    def rank(self) -> int:
        return len(self.a) // self.shape[0]

    @property
    def transposed(self) -> bool:
        """GPT-2's linear layers and some experts store their matrices as [inputs, outputs]."""
        return type(self.module).__name__ == "Conv1D" or getattr(self.module, "is_transposed", False)

    @property
    def shape(self) -> tuple[int, int, int]:
        """How many matrices, and the outputs and inputs of each."""
        *count, rows, columns = getattr(self.module, self.key).shape
        return (*(count or [1]), *((columns, rows) if self.transposed else (rows, columns)))

    def merged(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        a, b = by_expert(a.to(weight), b.to(weight), self.shape[0])
        factors = (a.mT, b.mT) if self.transposed else (b.contiguous(), a)
        return torch.baddbmm(weight, *factors, alpha=self.scale * self.module.lora_on).view_as(weight)


def parts_of(name: str) -> tuple[str, str]:
    """The names of A and B, given that of their matrix."""
    start = name.removesuffix("weight") if name.rpartition(".")[2] == "weight" else f"{name}_"
    return start + A, start + B


def by_expert(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Views of A as [experts, rank, inputs], and of B as [experts, outputs, rank]."""
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def as_stored(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Undoes `by_expert`."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def add_adapter(model: Any, rank: int, alpha: float, targets: Sequence[str] = (), seed: int = 0) -> None:
    """Freezes the model. B starts at 0, so its outputs stay as they are."""
    matrices, generator = _chosen(model, targets), torch.Generator().manual_seed(seed)
    if rank > (width := max(min(matrix.shape[1:]) for matrix in matrices)):
        raise ValueError(f"lora_rank is {rank}, but none of the matrices to adapt has a rank above {width}")
    model.requires_grad_(False)
    for matrix in matrices:
        weight, (count, outputs, inputs) = getattr(matrix.module, matrix.key), matrix.shape
        start = torch.empty(count * rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        a = start.to(weight.device, _trainable(weight))
        attach(matrix.module, Parameter(a), Parameter(a.new_zeros(outputs, len(a))), alpha / rank, matrix.key)


def can_adapt(module: Module, key: str = "weight") -> bool:
    """Whether this parameter is the weight of a linear layer, or a stack of experts."""
    if key == "weight":
        return type(module) is torch.nn.Linear or type(module).__name__ == "Conv1D"
    return hasattr(module, "is_transposed") and module.get_parameter(key).dim() == 3


def attach(module: Any, a: Parameter, b: Parameter, scale: float, key: str = "weight") -> None:
    """Gives the module's matrix of this name the adapter with these parameters."""
    if "lora_scales" not in vars(module):
        module.lora_scales, module.lora_on = {}, True
        if key == "weight":
            hooks = [module.register_forward_hook(_with_update)]
        else:
            hooks = [
                module.register_forward_pre_hook(_lend_merged),
                module.register_forward_hook(_take_back, always_call=True),
            ]
        module.lora_hooks = [hook.id for hook in hooks]
    for name, parameter in zip(parts_of(key), (a, b), strict=True):
        module.register_parameter(name, parameter)
    module.lora_scales[key] = scale


def remove_adapter(model: Module) -> None:
    """Takes the adapter off in place, without merging it."""
    for module in adapted(model).values():
        for hook in module.lora_hooks:
            for table in (
                module._forward_pre_hooks,
                module._forward_hooks,
                module._forward_hooks_always_called,
            ):
                table.pop(hook, None)
        parts = [name for key in module.lora_scales for name in parts_of(key)]
        for name in (*parts, "lora_scales", "lora_on", "lora_hooks"):
            delattr(module, name)


def adapted(model: Module) -> dict[str, Any]:
    """The modules that have an adapter, by name."""
    return {name: module for name, module in model.named_modules() if "lora_scales" in vars(module)}


def matrices(model: Module) -> dict[str, Matrix]:
    """The matrices that have an adapter, by their parameters' names."""
    modules = adapted(model).items()
    return {f"{path}.{key}": Matrix(module, key) for path, module in modules for key in module.lora_scales}


@contextlib.contextmanager
def switched_off(model: Module) -> Iterator[None]:
    before = {module: module.lora_on for module in adapted(model).values()}
    for module in before:
        module.lora_on = False
    try:
        yield
    finally:
        for module, on in before.items():
            module.lora_on = on


class Merged(Mapping[str, Tensor]):
    """The same model's weights without an adapter. Each sum is made when it is asked for, and not kept.

    Sums are float32 even for a narrower base, in whose dtype a young adapter would be rounded away.
    """

    def __init__(self, model: Module, tensors: Mapping[str, Tensor]) -> None:
        self._given, self._matrices = tensors, matrices(model)
        self._names = dict.fromkeys(name for name in tensors if not name.endswith(PARTS))

    def sums(self, name: str) -> bool:
        return name in self._matrices

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        weight = self._given[name]
        if not self.sums(name):
            return weight
        a, b = (self._given[part] for part in parts_of(name))
        return self._matrices[name].merged(weight.to(_trainable(weight)), a, b)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def save_adapter(model: Any, folder: Path) -> None:
    """In peft's format."""
    chosen = matrices(model)
    first = next(iter(chosen.values()))
    linear = {
        name.removesuffix(".weight"): matrix for name, matrix in chosen.items() if matrix.key == "weight"
    }
    stacks = {name: matrix for name, matrix in chosen.items() if matrix.key != "weight"}
    short = sorted({name.rpartition(".")[2] for name in linear})
    # Beside experts, peft would take a short name such as up_proj to mean them too.
    exact = {name for name, _ in model.named_modules() if _matches(name, short)} == linear.keys()
    base, classifies = Path(model.name_or_path), type(model).__name__.endswith("ForSequenceClassification")
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if classifies else "CAUSAL_LM",
        "base_model_name_or_path": str(base.resolve()) if base.name and base.is_dir() else model.name_or_path,
        "r": first.rank,
        "lora_alpha": _alpha(first),
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": short if exact and not _stacks(model) else list(linear),
        "fan_in_fan_out": any(matrix.transposed for matrix in linear.values()),
        "inference_mode": True,
    }
    if stacks:
        config["target_parameters"] = list(stacks)
    if odd := {n: m for n, m in (linear | stacks).items() if (m.rank, m.scale) != (first.rank, first.scale)}:
        config["rank_pattern"] = {name: matrix.rank for name, matrix in odd.items()}
        config["alpha_pattern"] = {name: _alpha(matrix) for name, matrix in odd.items()}
    tensors = {}
    for name, matrix in chosen.items():
        # peft wraps a module once for each of its adapted parameters, in their order.
        keys = [key for key in matrix.module._parameters if key in matrix.module.lora_scales]
        path = name.rpartition(".")[0] + ".base_layer" * keys[::-1].index(matrix.key)
        for part, tensor in zip(PARTS, (matrix.a, matrix.b), strict=True):
            tensors[f"base_model.model.{path}.{part}.weight"] = tensor.detach().cpu().contiguous()
    if classifies:  # its head is trained in full
        head = {n: p for n, p in model.named_parameters() if not n.startswith(f"{model.base_model_prefix}.")}
        tensors |= {f"base_model.model.{name}": p.detach().cpu().contiguous() for name, p in head.items()}
        config["modules_to_save"] = sorted({name.partition(".")[0] for name in head})
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _alpha(matrix: Matrix) -> float:
    return round(matrix.scale * matrix.rank, 10)


def _with_update(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not layer.lora_on:
        return output
    low = functional.linear(inputs[0], layer.lora_A.to(inputs[0].dtype)) * layer.lora_scales["weight"]
    return output + functional.linear(low, layer.lora_B.to(low.dtype))


def _lend_merged(module: Any, _: Any) -> None:
    for key in module.lora_scales if module.lora_on else ():
        matrix, weight = Matrix(module, key), module.get_parameter(key)
        with torch.autocast(weight.device.type, enabled=False):
            vars(module)[key] = matrix.merged(weight, matrix.a, matrix.b)  # found before the parameter is


def _take_back(module: Any, *_: Any) -> None:
    for key in module.lora_scales:
        vars(module).pop(key, None)


def _trainable(weight: Tensor) -> torch.dtype:
    """A dtype beside this weight's in which a small step does not vanish."""
    return torch.promote_types(weight.dtype, torch.float32)


def _matches(name: str, targets: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def answers_to(name: str, key: str, targets: Sequence[str]) -> bool:
    """A stack of experts also answers to its module's name, and to those of the matrices that it joins."""
    path = name.rpartition(".")[0]
    halves = [f"{path}.gate_proj", f"{path}.up_proj"] if key == "gate_up_proj" else []
    return any(_matches(x, targets) for x in [name, *([] if key == "weight" else [path, *halves])])


def _stacks(model: Module) -> dict[str, Matrix]:
    return {
        f"{path}.{key}": Matrix(module, key)
        for path, module in model.named_modules()
        for key, _ in module.named_parameters(recurse=False)
        if key != "weight" and can_adapt(module, key)
    }


def candidates(model: Any) -> dict[str, Matrix]:
    """The matrices that could have an adapter, by the names that targets are matched with."""
    head, refused = model.get_output_embeddings(), ["out_proj"] * (model.config.model_type in _MAMBAS)
    return {
        name: Matrix(layer)
        for name, layer in model.named_modules()
        if can_adapt(layer) and layer is not head and not _matches(name, refused)
    } | _stacks(model)


def _chosen(model: Any, targets: Sequence[str]) -> list[Matrix]:
    found, native = candidates(model), not why_not_native(model)
    called = {matrix.module for matrix in found.values()} if native else _called(model)
    usable = {name: matrix for name, matrix in found.items() if matrix.module in called}
    if not usable:
        raise ValueError(f"{type(model).__name__} has no linear layer that LoRA can adapt")
    for target in targets:
        if not any(answers_to(name, matrix.key, [target]) for name, matrix in usable.items()):
            choices = " ".join(sorted({name.rpartition(".")[2] for name in usable}))
            raise ValueError(
                f"lora_targets: {target!r} is not a layer that can be adapted; these are: {choices}"
            )
    return [matrix for name, matrix in usable.items() if not targets or answers_to(name, matrix.key, targets)]


def _called(model: Any) -> set[Module]:
    """Some models read a layer's matrix without calling the layer. An adapter there would do nothing."""
    called = set()
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(lambda module, *_: called.add(module)))
        ids = torch.ones(1, 2, dtype=torch.long, device=model.device)
        model(input_ids=ids, attention_mask=ids, use_cache=False)
    return called
