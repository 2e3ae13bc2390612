"""fastrl in TorchRL: the engine as a policy, environments as an `EnvBase`, and GAE on our kernels."""

from fastrl.integrations._peers import installed

installed("torchrl")

from fastrl.integrations.torchrl._env import EnvWrapper  # noqa: E402
from fastrl.integrations.torchrl._gae import GAE, generalized_advantage_estimate  # noqa: E402
from fastrl.integrations.torchrl._policy import EngineWrapper  # noqa: E402

__all__ = ["GAE", "EngineWrapper", "EnvWrapper", "generalized_advantage_estimate"]
