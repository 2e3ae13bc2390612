"""Ops over a vocabulary: log-probs, the fused output layer and sampling."""

import torch
from torch import Tensor

from fastrl import ops
from fastrl.bench import limits
from fastrl.bench.case import Case, Outputs, Settings
from fastrl.bench.machine import peer
from fastrl.bench.op import Forward, Op, backward

TOP_P = 0.9


def _logits(settings: Settings, *shape: int) -> Tensor:
    return torch.randn(shape, device=settings.device).mul_(3)


def logprobs(
    settings: Settings,
    batch: int,
    length: int,
    vocab: int,
    dtype: torch.dtype = torch.float32,
    entropy: bool = False,
    gradient: bool = False,
) -> Case:
    logits = _logits(settings, batch, length, vocab).to(dtype)
    tokens = torch.randint(vocab, (batch, length), device=settings.device)
    op = Op(settings, tolerance=1e-3 if dtype == torch.float32 else 2e-2)  # TRL rounds to the input's dtype
    if gradient:
        op = Op(settings, backward("logp", torch.randn(batch, length, device=settings.device), logits=logits))

    def ours(backend: str) -> Outputs:
        if not entropy:
            return {"logp": ops.logprobs(logits, tokens, backend=backend)}
        logp, spread = ops.logprobs_and_entropy(logits, tokens, backend=backend)
        return {"logp": logp, "entropy": spread}

    def trl() -> Forward:
        utils = peer("trl.trainer.utils")
        if not entropy:
            return lambda: {"logp": utils.selective_log_softmax(logits, tokens)}
        return lambda: {
            "logp": utils.selective_log_softmax(logits, tokens),
            "entropy": utils.entropy_from_logits(logits),
        }

    def trl_fused() -> Forward:
        both = peer("trl.trainer.utils").selective_log_softmax_and_entropy
        return lambda: dict(zip(("logp", "entropy"), both(logits, tokens), strict=True))

    def liger() -> Forward:
        loss = peer("liger_kernel.transformers").LigerCrossEntropyLoss(reduction="none")
        rows = logits.view(-1, vocab)
        return lambda: {"logp": -loss(rows, tokens.view(-1)).view_as(tokens)}

    peers = [op.peer("TRL", trl)]
    if entropy:
        peers.append(op.peer("TRL, one call", trl_fused))
    elif not gradient:  # with one, Liger overwrites the logits that the contenders share
        peers += op.gpu_peer("Liger", liger)
    name = "logprobs_and_entropy" if entropy else "logprobs"
    passes = 3 if gradient else 1  # backward reads the logits again and writes their gradient
    return Case(
        f"{name} [{batch}, {length}, {vocab}], {str(dtype).removeprefix('torch.')}"
        + (", forward and backward" if gradient else ""),
        [*op.ours(ours), *peers, *limits.bandwidth(settings, passes * logits.nbytes)],
    )


def linear_logprobs(
    settings: Settings, batch: int, length: int, vocab: int, width: int = 576, entropy: bool = False
) -> Case:
    rows, device = batch * length, settings.device
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    hidden = torch.randn(rows, width, device=device).to(dtype)
    weight = _logits(settings, vocab, width).div_(width**0.5).to(dtype)
    tokens = torch.randint(vocab, (rows,), device=device)
    after = backward("logp", torch.randn(rows, device=device), hidden=hidden, weight=weight)
    op = Op(settings, after, tolerance=1e-3 if dtype == torch.float32 else 5e-2)

    def ours(backend: str) -> Outputs:
        if not entropy:
            return {"logp": ops.linear_logprobs(hidden, weight, tokens, backend=backend)}
        logp, spread = ops.linear_logprobs_and_entropy(hidden, weight, tokens, backend=backend)
        return {"logp": logp, "entropy": spread.detach()}

    def trl() -> Forward:
        utils = peer("trl.trainer.utils")
        names = ("logp", "entropy") if entropy else ("logp",)
        options = (1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, names[1:])
        head = utils._ChunkedLogProbFunction.apply
        return lambda: dict(zip(names, head(hidden, weight, None, tokens, *options), strict=False))

    def eager() -> Outputs:
        log_p = (hidden @ weight.T).log_softmax(-1, dtype=torch.float32)
        outputs = {"logp": log_p.gather(1, tokens[:, None])[:, 0]}
        with torch.no_grad():
            return outputs | {"entropy": -(log_p.exp() * log_p).sum(1)} if entropy else outputs

    def liger() -> Forward:
        module = peer("liger_kernel.ops.fused_linear_scaled_cross_entropy")
        loss = module.LigerFusedLinearScaledCrossEntropyFunction.apply
        return lambda: {"logp": -loss(hidden, weight, tokens)}

    return Case(
        f"linear_logprobs{'_and_entropy' if entropy else ''} {rows} x {width} x {vocab}, "
        f"{str(dtype).removeprefix('torch.')}, forward and backward",
        [
            *op.ours(ours),
            op.peer("TRL", trl),
            op.peer("matmul + log-softmax", lambda: eager),
            *([] if entropy else op.gpu_peer("Liger", liger)),
            *limits.gemm(settings, 3 * 2 * rows * width * vocab, dtype),
        ],
        rounds=3 if device == "cpu" and rows * vocab > 1e7 else 9,
        patience=10 if rows * vocab > 1e8 else 2,
        notes=["The limit counts three products. Not keeping the logits takes a fourth, which caps at 75%."],
    )


def sample(settings: Settings, batch: int, vocab: int) -> Case:
    logits = _logits(settings, batch, vocab)

    def digest(tokens: Tensor) -> Outputs:
        """Draws differ, but each must lie in the nucleus."""
        p = logits.softmax(1)
        likelier = (p * (p > p.gather(1, tokens.long().view(-1, 1)))).sum(1)
        return {"in the nucleus": likelier < TOP_P + 1e-3}

    def transformers() -> Forward:
        warp = peer("transformers").TopPLogitsWarper(TOP_P)  # at temperature 1 generate adds no other
        return lambda: torch.multinomial(warp(None, logits).softmax(-1), 1)

    def flashinfer() -> Forward:
        draw = peer("flashinfer.sampling").top_p_sampling_from_probs
        return lambda: draw(logits.softmax(-1), TOP_P)

    op = Op(settings, digest=digest)
    return Case(
        f"sample [{batch}, {vocab}], float32, top-p {TOP_P}",
        [
            *op.ours(lambda backend: ops.sample(logits, top_p=TOP_P, backend=backend)[0]),
            op.peer("transformers", transformers),
            *op.gpu_peer("FlashInfer", flashinfer),
            *limits.bandwidth(settings, logits.nbytes),
        ],
    )
