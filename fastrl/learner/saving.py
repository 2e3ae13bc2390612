"""Writes the weights as other programs load them."""

import copy
from pathlib import Path
from typing import Any

import torch

from fastrl.learner.policy import Policy
from fastrl.models import lora, multimodal
from fastrl.models.loading import Model, Tokenizer, merged, save_model, save_tokenizer
from fastrl.parallel import sharding


@torch.no_grad()
def save(
    policy: Policy, tokenizer: Tokenizer, peft: Any, folder: Path, merge: bool, dtype: torch.dtype | None
) -> None:
    """`peft` is the peft model that the learner was given, if it was given one."""
    if folder.is_file():
        raise NotADirectoryError(f"cannot save to {folder}, which is a file")
    as_adapter = not merge and bool(peft or lora.adapted(policy.model))
    # transformers would go on loading the adapter in place of the model, or put it on the wrong base.
    other = "config.json" if as_adapter else lora.CONFIG
    if (folder / other).exists():
        raise FileExistsError(
            f"{folder} holds {'a whole model' if as_adapter else 'an adapter'}: save elsewhere"
        )
    model = _gathered(policy, as_adapter) if policy.sharded else policy.model
    if policy.ranks.rank:
        return
    if merge and peft and not lora.adapted(model):  # only peft knows what its layers add up to
        model = merged(copy.deepcopy(peft).float())
    if not as_adapter:
        save_model(model, tokenizer, folder, dtype or torch.float32)
        return
    if peft:
        _save_with_peft(peft, policy, model, folder)
    else:
        lora.save_adapter(multimodal.whole_model(model), folder)
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)


def _gathered(policy: Policy, trained_only: bool) -> Model:
    """Only rank 0 keeps what is gathered."""
    weights = {}
    with policy.lockstep():
        for name, parameter in policy.model.named_parameters():
            weights[name] = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            if parameter.requires_grad or name.endswith(lora.PARTS) or not trained_only:
                whole = sharding.whole(parameter)
                weights[name] = weights[name] if policy.ranks.rank else whole.cpu()
    return policy.copy(weights.__getitem__)


def _save_with_peft(peft: Any, policy: Policy, model: Model, folder: Path) -> None:
    """The peft model has the learner's own parameters, unless sharding has replaced them."""
    if policy.sharded:
        (adapter,) = peft.active_adapters
        wrapped = hasattr(peft.get_base_model().base_model, "language_model")
        for name, matrix in lora.matrices(multimodal.whole_model(model) if wrapped else model).items():
            theirs = peft.get_base_model().get_submodule(name.rpartition(".")[0])
            while getattr(theirs, "parameter_name", "weight") != matrix.key:
                theirs = theirs.base_layer
            theirs.lora_A[adapter].weight.data, theirs.lora_B[adapter].weight.data = matrix.a, matrix.b
    peft.save_pretrained(folder)
