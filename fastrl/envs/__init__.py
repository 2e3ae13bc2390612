"""Text environments, the conversation with them, and transforms that add behaviour to any of them."""

from fastrl.envs.base import Context, Env, Step, Transform
from fastrl.envs.chat_env import ChatEnv
from fastrl.envs.registry import make, register
from fastrl.envs.transforms.limits import DropThinking, SlidingWindow, TurnLimit

__all__ = [
    "ChatEnv",
    "Context",
    "DropThinking",
    "Env",
    "SlidingWindow",
    "Step",
    "Transform",
    "TurnLimit",
    "make",
    "register",
]
