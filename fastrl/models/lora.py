"""LoRA: each chosen matrix W is frozen and acts as W + scale * B A.

A and B are two more parameters of the layer that has W, so the model keeps its classes and weight names.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module, Parameter, functional

PARTS = A, B = "lora_A", "lora_B"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def add_adapter(model: Any, rank: int, alpha: float, targets: Sequence[str] = (), seed: int = 0) -> None:
    """Freezes the model. B starts at 0, so its outputs stay as they are."""
    layers, generator = _chosen(model, targets), torch.Generator().manual_seed(seed)
    if rank > (width := max(min(layer.weight.shape) for layer in layers)):
        raise ValueError(f"lora_rank is {rank}, but none of the matrices to adapt has a rank above {width}")
    model.requires_grad_(False)
    for layer in layers:
        outputs, inputs = (layer.weight.T if _transposed(layer) else layer.weight).shape
        start = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        layer.register_parameter(A, Parameter(start.to(layer.weight)))
        layer.register_parameter(B, Parameter(layer.weight.new_zeros(outputs, rank)))
        layer.lora_scale = alpha / rank
        layer.register_forward_hook(_with_update)


def adapted(model: Module) -> dict[str, Any]:
    """The layers that have an adapter, by name."""
    return {name: layer for name, layer in model.named_modules() if "lora_scale" in vars(layer)}


@contextlib.contextmanager
def switched_off(model: Module) -> Iterator[None]:
    scales = {layer: layer.lora_scale for layer in adapted(model).values()}
    for layer in scales:
        layer.lora_scale = 0.0
    try:
        yield
    finally:
        for layer, scale in scales.items():
            layer.lora_scale = scale


def effective_parameters(module: Module) -> dict[str, Tensor]:
    """With the scale folded into each B, and without the adapters that are off."""
    parameters: dict[str, Tensor] = dict(module.named_parameters())
    for path in [name.removesuffix(f".{B}") for name in parameters if name.endswith(B)]:
        layer: Any = module.get_submodule(path)
        if layer.lora_scale:
            parameters[f"{path}.{B}"] = layer.lora_B * layer.lora_scale
        else:
            del parameters[f"{path}.{A}"], parameters[f"{path}.{B}"]
    return parameters


class Merged(Mapping[str, Tensor]):
    """The same model's weights without an adapter. Each sum is made when it is asked for, and not kept."""

    def __init__(self, model: Module, tensors: Mapping[str, Tensor]) -> None:
        self._given = tensors
        self._names = dict.fromkeys(name for name in tensors if not name.endswith(PARTS))
        self._layers = {f"{path}.weight": layer for path, layer in adapted(model).items()}

    def sums(self, name: str) -> bool:
        return name in self._layers

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        if not self.sums(name):
            return self._given[name]
        layer, base = self._layers[name], self._given[name]
        a, b = (self._given[name.removesuffix("weight") + part].to(base) for part in PARTS)
        factors = (a.T, b.T) if _transposed(layer) else (b, a)
        return torch.addmm(base, *factors, alpha=layer.lora_scale)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def save_adapter(model: Any, folder: Path) -> None:
    """In peft's format."""
    layers = adapted(model)
    first = next(iter(layers.values()))
    short = sorted({name.rpartition(".")[2] for name in layers})
    exact = {name for name, _ in model.named_modules() if _matches(name, short)} == layers.keys()
    base = Path(model.name_or_path)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base.resolve()) if base.name and base.is_dir() else model.name_or_path,
        "r": len(first.lora_A),
        "lora_alpha": round(first.lora_scale * len(first.lora_A), 10),
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": short if exact else list(layers),
        "fan_in_fan_out": _transposed(first),
        "inference_mode": True,
    }
    tensors = {
        f"base_model.model.{name}.{part}.weight": getattr(layer, part).detach().cpu().contiguous()
        for name, layer in layers.items()
        for part in PARTS
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _with_update(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not layer.lora_scale:
        return output
    low = functional.linear(inputs[0], layer.lora_A) * layer.lora_scale
    return output + functional.linear(low, layer.lora_B)


def _transposed(layer: Module) -> bool:
    """GPT-2's linear layers store their matrix the other way round."""
    return type(layer).__name__ == "Conv1D"


def _matches(name: str, targets: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _chosen(model: Any, targets: Sequence[str]) -> list[Any]:
    head = model.get_output_embeddings()
    linear = {
        name: layer
        for name, layer in model.named_modules()
        if (type(layer) is torch.nn.Linear or _transposed(layer)) and layer is not head
    }
    # Some models read a layer's matrix without calling the layer. Training would not see an adapter there.
    called = set()
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for layer in linear.values():
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: called.add(layer)))
        ids = torch.ones(1, 2, dtype=torch.long, device=model.device)
        model(input_ids=ids, attention_mask=ids, use_cache=False)
    usable = {name: layer for name, layer in linear.items() if layer in called}
    if not usable:
        raise ValueError(f"{type(model).__name__} has no linear layer that LoRA can adapt")
    for target in targets:
        if not any(_matches(name, [target]) for name in usable):
            choices = " ".join(sorted({name.rpartition(".")[2] for name in usable}))
            raise ValueError(
                f"lora_targets: {target!r} is not a layer that can be adapted; these are: {choices}"
            )
    return [layer for name, layer in usable.items() if not targets or _matches(name, targets)]
