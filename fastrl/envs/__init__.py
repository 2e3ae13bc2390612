"""Text environments, the conversation with them, and transforms that add behaviour to any of them."""

from fastrl.envs.base import Context, Step, Transform
from fastrl.envs.chat_env import ChatEnv, Env
from fastrl.envs.registry import make, register
from fastrl.envs.transforms.limits import DropThinking, SlidingWindow, TurnLimit
from fastrl.envs.transforms.partner import Partner
from fastrl.envs.transforms.rewards import KLPenalty, Reward
from fastrl.envs.transforms.tool_use import Tools

__all__ = [
    "ChatEnv",
    "Context",
    "DropThinking",
    "Env",
    "KLPenalty",
    "Partner",
    "Reward",
    "SlidingWindow",
    "Step",
    "Tools",
    "Transform",
    "TurnLimit",
    "make",
    "register",
]
