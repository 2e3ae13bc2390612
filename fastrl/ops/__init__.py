"""Fast, differentiable ops for RL on language models. They need only torch.

- Floating inputs are float32, bfloat16 or float16, with any strides. Sums and results are float32, also under
  autocast, and a gradient has the dtype of its input.
- A mask selects and does not weigh. What stands at a masked position, even NaN, reaches no result.
- `backend` is `cpu`, `cuda`, `triton` or `reference`, which is plain PyTorch and takes float64. None picks a
  kernel for the device, or warns once and uses the reference. A named one that cannot run raises.
- Kernels have no second derivative, and do not support `torch.func`. The storage of a gradient of 32 MiB or
  more may be reused, and cannot be resized.
- `torch.compile(fullgraph=True)` works, but each new value of a float setting compiles again. Values inside a
  tensor setting are checked only on a CPU and outside `torch.compile`.
"""

from fastrl.ops import backends, self_check
from fastrl.ops._gae import discounted_returns, gae
from fastrl.ops._linear_logprobs import linear_logprobs, linear_logprobs_and_entropy
from fastrl.ops._logprobs import logprobs, logprobs_and_entropy
from fastrl.ops._losses import PolicyLoss, ValueLoss, ppo_loss, value_loss
from fastrl.ops._sample import sample

__all__ = [
    "PolicyLoss",
    "ValueLoss",
    "discounted_returns",
    "gae",
    "linear_logprobs",
    "linear_logprobs_and_entropy",
    "logprobs",
    "logprobs_and_entropy",
    "ppo_loss",
    "sample",
    "value_loss",
]

backends.disagreement = self_check.disagreement
