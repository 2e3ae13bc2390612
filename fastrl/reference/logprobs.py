"""Log-probabilities and entropies of softmax(z), z = logits * scale, or softcap * tanh(z / softcap)."""

import torch
from torch import Tensor

from fastrl.reference.precision import widen

IGNORED = -100


def logprobs(
    logits: Tensor, tokens: Tensor, scale: float = 1.0, softcap: float = 0.0, with_entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    scored = tokens != IGNORED
    x = torch.where(scored[..., None], widen(logits), 0.0)
    if softcap:
        x = softcap / scale * torch.tanh(x * (scale / softcap))
    top = x.detach().amax(-1, keepdim=True)
    # A NaN row that a later mask discards must get a gradient of 0, and 0 * NaN is not: so set it aside.
    broken = ~top[..., 0].isfinite()
    # Shift first: scaling a large logit would round away its distance from the others.
    z = torch.where(broken[..., None], 0.0, x - top) * scale
    # Not log_softmax: on a CPU it adds a long row's terms one after another, and loses a digit.
    log_p = z - z.logsumexp(-1, keepdim=True)
    index = tokens.clamp(0, x.shape[-1] - 1)
    logp = log_p.gather(-1, index[..., None]).squeeze(-1)
    logp = torch.where(scored, torch.where(broken | (index != tokens), torch.nan, logp), 0.0)
    if not with_entropy:
        return logp, None
    p = log_p.exp()
    entropy = -(p * torch.where(p == 0, 0.0, log_p)).sum(-1)
    return logp, torch.where(scored, torch.where(broken, torch.nan, entropy), 0.0)


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    scale: float = 1.0,
    softcap: float = 0.0,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:
    hidden = widen(hidden)
    finite = hidden.isfinite().all(-1, keepdim=True)
    with torch.autocast(hidden.device.type, enabled=False):
        logits = torch.where(finite, hidden, 0.0) @ weight.to(hidden.dtype).T
    if bias is not None:
        logits = logits + bias
    return logprobs(torch.where(finite, logits, torch.nan), tokens, scale, softcap, with_entropy)
