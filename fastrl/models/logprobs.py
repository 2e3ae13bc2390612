"""A model's log-probabilities of the targets of a packed batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrl import ops
from fastrl.models.ends import head_logprobs
from fastrl.models.hidden import laid_out, native_hidden, native_spec, packed_hidden, product_dtype, take
from fastrl.models.kept import Recall
from fastrl.models.loading import Model
from fastrl.models.routing import Routing
from fastrl.models.rows import as_rows, round_without_bias
from fastrl.models.spec import EMBEDDING, HEAD
from fastrl.models.trunk import Trunk
from fastrl.models.working import WorkingWeights
from fastrl.ops import checks as check
from fastrl.ops.products import without_autocast
from fastrl.ops.rounding import narrow
from fastrl.types import PackedBatch

# Not native, but their logits too are just a product with the last hidden state, and so need never exist.
# Where the config has `final_logit_softcapping`, that caps them.
PLAIN_HEADS = (
    "GPT2LMHeadModel",
    *(
        f"{family}ForCausalLM"
        for family in (
            *("Gemma", "Gemma2", "Gemma3", "GPTNeoX", "Llama", "Mistral", "Mixtral", "Olmo2", "Olmo3"),
            *("Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3"),
        )
    ),
)


def packed_logprobs(
    model: Model,
    batch: PackedBatch,
    temperature: float = 1.0,
    with_entropy: bool = False,
    into_grad: bool = False,
    value_head: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """[logp], then entropy and values if asked for, shaped like `batch.layout` and 0 past the last action.

    Differentiable in the parameters of the transformers model, with dropout off for native architectures.
    `into_grad` lets backward write straight to each `.grad`, past any hooks, which saves memory and time.
    """
    forward = PackedPass(model, batch, into_grad)
    results = forward.logprobs(temperature, with_entropy)
    if value_head is not None:
        results.append(value_head(forward.hidden))
    return [laid_out(result, batch) for result in results]


class PackedPass:
    """One pass through a model's layers. Where it can, it leaves the output layer until that is asked for.

    With `replay`, a native model's tokens go to the experts that the batch says the sampler chose. With
    `recall`, it computes only what the engine has not kept. Batches that share a prompt need one `trunk`.
    """

    def __init__(
        self,
        model: Model,
        batch: PackedBatch,
        into_grad: bool = False,
        replay: bool = True,
        recall: Recall | None = None,
        trunk: Trunk | None = None,
    ) -> None:
        self._recall = recall
        self._model, self._batch, self._into_grad = model, batch, into_grad
        spec = native_spec(model)
        self._dtype, self._native = product_dtype(model), spec is not None
        self._logits: Tensor | None = None
        self._scale, self._cap = 1.0, getattr(model.config, "final_logit_softcapping", None)
        self.router_logits: list[Tensor] = []  # [tokens, experts] for each native layer that has experts
        self.routing_mismatch: Tensor | None = None  # see `Routing.mismatch`
        if spec:
            routing, self._scale, self._cap = (
                Routing(spec, batch.routing, replay),
                spec.logit_scale,
                spec.logit_cap,
            )
            self.hidden, self.router_logits = native_hidden(
                model, spec, batch, routing, into_grad, recall, trunk
            )
            self.routing_mismatch = routing.mismatch()
        elif _has_plain_head(model):
            self.hidden = packed_hidden(model, batch, into_grad)  # [targets, width]
        else:
            self.hidden, self._logits = _through_its_own_head(model, batch)

    def logprobs(self, temperature: float, with_entropy: bool) -> list[Tensor]:
        """[logp] or [logp, entropy], with one value for each target."""
        model, tokens = self._model, self._batch.target_tokens
        if self._logits is not None and with_entropy:
            return [*ops.logprobs_and_entropy(self._logits, tokens, temperature=temperature)]
        if self._logits is not None:
            return [ops.logprobs(self._logits, tokens, temperature=temperature)]
        weight, working = model.get_output_embeddings().weight, WorkingWeights.of(model)
        copy = working.head if working else narrow(weight, self._name_of(weight), self._dtype)
        hidden = self.hidden if self._scale == 1 else self.hidden * self._scale
        with without_autocast(weight.device):
            return head_logprobs(
                hidden,
                weight,
                copy,
                tokens,
                temperature,
                self._cap,
                with_entropy,
                self._into_grad,
                self._dtype,
                self._recall,
            )

    def _name_of(self, weight: Tensor) -> str:
        if self._native:
            return EMBEDDING if weight is self._model.model.embed_tokens.weight else HEAD
        return next(name for name, parameter in self._model.named_parameters() if parameter is weight)


def _has_plain_head(model: Model) -> bool:
    kind, head = type(model), model.get_output_embeddings()
    known = kind.__name__ in PLAIN_HEADS and kind.__module__.startswith("transformers.models.")
    return known and type(head) is torch.nn.Linear and head.bias is None


def _through_its_own_head(model: Model, batch: PackedBatch) -> tuple[Tensor, Tensor]:
    """The targets' hidden states and logits. If the model calls its output layer, that sees no other row."""
    check.token_ids(batch.tokens, len(model.get_input_embeddings().weight))
    round_without_bias(model)
    inputs, index = as_rows(batch)
    cut = []

    def only_targets(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if len(args) != 1 or args[0].shape[:-1] != inputs["input_ids"].shape:
            return None
        cut.append(True)
        return (take(args[0].flatten(0, 1), index)[None],)

    head = model.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(only_targets):
        output = model(**inputs, output_hidden_states=True)
    logits = output.logits.flatten(0, 1)
    return take(output.hidden_states[-1].flatten(0, 1), index), logits if cut else take(logits, index)
