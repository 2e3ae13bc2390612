"""The reward functions, the judge and the environment that the stored runs name."""

from fastrl.envs import Env


def low(completion_ids):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


def high(completion_ids):
    return [1 - share for share in low(completion_ids)]


def plainer(prompt, a, b):
    """Prefers the answer with more ASCII characters."""
    texts = (x if isinstance(x, str) else "".join(message["content"] for message in x) for x in (a, b))
    first, second = (sum(map(str.isascii, text)) for text in texts)
    return 0.5 + 0.15 * max(-3, min(3, first - second))


class Talk(Env):
    inline = True

    def reset(self, seed=None):
        self.left = self.random.randint(1, 3)
        return f"{self.left} to go", {}

    def step(self, action):
        self.left -= 1
        return f"{self.left} to go", low([action.token_ids])[0] / 3, not self.left, False, {}
