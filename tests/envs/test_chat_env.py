import asyncio
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastrl.envs import ChatEnv, Context, Env, Partner, Tools, Transform, TurnLimit, make, register
from fastrl.types import Problem


class Dice(Env):
    def reset(self, seed=None):
        return str(self.random.random()), {}

    def step(self, action):
        return str(self.random.random()), 1, False, False, {}


class Duck:
    reset, step = Dice.reset.__wrapped__, Dice.step


class Later(Env):
    async def reset(self, seed=None):
        await asyncio.sleep(0)
        self.loop = asyncio.get_running_loop()
        return str(self.random.random()), {}

    async def step(self, action):
        return Dice.step(self, action)


class Returns:
    def __init__(self, outcome=None, opening=("hi", {})):
        self.reset, self.step = lambda seed: opening, lambda action: outcome


def said(messages):
    return [message["content"] for message in messages]


@pytest.mark.parametrize("kind", [Dice, Duck, Later])
def test_each_environment_has_its_own_seeded_stream(kind):
    def play(seed):
        chat = ChatEnv(kind())
        chat.reset(np.int64(seed))
        return said(chat.step("a")[0])

    before = random.getstate()
    with ThreadPoolExecutor(8) as pool:
        for seed, texts in enumerate(pool.map(play, range(32))):
            oracle = random.Random(seed)
            assert texts == [str(oracle.random()), "a", str(oracle.random())]
    assert random.getstate() == before


def test_the_stream_is_not_rewound_by_super_or_by_a_reset_without_a_seed():
    class Twice(Dice):
        def reset(self, seed=None):
            return f"{self.random.random()} {super().reset(seed)[0]}", {}

    env, oracle = Twice(), random.Random(5)
    assert f"{env.reset(seed=5)[0]} {env.reset()[0]}".split() == [str(oracle.random()) for _ in range(4)]


def test_the_seed_reaches_any_reset_that_can_take_it():
    env = Returns()
    env.reset = lambda **options: (str(options), {})
    assert said(ChatEnv(env).reset(3)[0]) == ["{'seed': 3}"]
    env.reset = lambda: (str(env.random.random()), {})
    assert said(ChatEnv(env).reset(3)[0]) == [str(random.Random(3).random())]


def test_async_environments_share_one_loop():
    envs = [Later() for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda env: ChatEnv(env).reset(0), envs))
    assert len({env.loop for env in envs}) == 1


def test_the_context_is_a_copy_and_keeps_the_final_observation():
    opening = [{"role": "system", "content": "theirs"}, {"role": "user", "content": "q"}]
    chat = ChatEnv(Returns(("bye", np.float32(2), np.True_, 0, {}), (opening, {})), system_prompt="ours")
    first, _ = chat.reset()
    first[1]["content"] = "changed"
    context, *rest = chat.step("a")
    assert said(context) == ["ours\n\ntheirs", "q", "a", "bye"]
    assert rest == [2.0, True, False, {}]
    assert (len(first), said(opening)) == (2, ["theirs", "q"])
    with pytest.raises(RuntimeError, match="call reset"):
        chat.step("again")


def test_a_chat_env_around_another_is_one_conversation():
    chat = ChatEnv(make("math-tools"), system_prompt="Be brief.")
    chat.reset(0)
    context = chat.step(chat.demonstrate())[0]
    assert [message["role"] for message in context] == ["system", "user", "assistant", "tool"]
    assert ChatEnv.of(chat) is chat


def test_a_formatted_context_passes_through_and_takes_no_messages():
    def formatted():
        return ChatEnv(Returns((Context("2"), None, False, False, {}), (Context("1"), {})))

    chat = formatted().append_transform(TurnLimit(1))
    assert chat.reset()[0] == "1"
    context, *rest = chat.step("a")
    assert (type(context), context, rest) == (Context, "2", [None, False, True, {}])
    for chat in ChatEnv(formatted(), "system"), formatted().append_transform(Tools("calculator")):
        with pytest.raises(ValueError, match="formats its own context"):
            chat.reset()


@pytest.mark.parametrize(
    ("outcome", "complaint"),
    [
        (("o", 1.0, True, {}), "terminated, truncated, info"),
        (None, "not None"),
        ((3, 1.0, True, False, {}), "observation 3"),
        (([{"content": "x"}], 1.0, True, False, {}), "list of messages"),
        (("o", float("nan"), True, False, {}), "finite number"),
        (("o", "1", True, False, {}), "finite number"),
        (("o", 1e300, True, False, {}), "finite number"),
        (("o", 1.0, "no", False, {}), "for terminated"),
        (("o", 1.0, True, False, None), "must be a dict"),
        (("o", 1.0, True, False, {"success": 2}), "success"),
        (("o", 1.0, True, False, {"metrics": {"a": "b"}}), "metrics"),
    ],
)
def test_a_wrong_return_value_is_explained(outcome, complaint):
    chat = ChatEnv(Returns(outcome))
    chat.reset()
    with pytest.raises((TypeError, ValueError), match=f"Returns.step.*{complaint}"):
        chat.step("a")


def test_a_wrong_opening_is_explained():
    with pytest.raises(TypeError, match=r"reset must return \(observation, info\)"):
        ChatEnv(Returns(opening="hi")).reset()
    with pytest.raises(ValueError, match="nothing to reply to"):
        ChatEnv().reset()
    with pytest.raises(ValueError, match="makes its own problems"):
        ChatEnv(Dice()).reset(0, Problem("q"))


def test_inline_needs_every_part():
    assert make("nim").append_transform(TurnLimit(2)).append_transform(Tools("calculator")).inline
    assert not make("nim").append_transform(Partner(str)).inline
    assert not Dice().append_transform(TurnLimit(2)).inline


def test_close_reaches_every_part_though_one_fails():
    closed = []

    class Closing(Dice):
        async def close(self):
            closed.append("env")

    class Failing(Transform):
        def close(self):
            raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        Closing().append_transform(Failing()).close()
    assert closed == ["env"]


def test_make_finds_registered_names_and_files(tmp_path):
    register("tiny-guess", lambda high, low=1: make("guess-number", low=low, high=high), high=3)
    assert (make("tiny-guess").high, make("tiny-guess", high=5).high) == (3, 5)
    (tmp_path / "mine.py").write_text(
        "class Mine:\n"
        "    def __init__(self, name): self.name = name\n"
        "    def reset(self, seed=None): return self.name, {}\n"
        "    def step(self, action): ...\n"
        "def nothing(): ...\n"
    )
    assert said(make(f"{tmp_path}/mine.py:Mine", name="x").reset()[0]) == ["x"]
    for name, complaint in ("Mine", "missing a required argument"), ("nothing", "None"), ("Min", "has Mine"):
        with pytest.raises(ValueError, match=complaint):
            make(f"{tmp_path}/mine.py:{name}")


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("guess_number", {}, "did you mean 'guess-number'"),
        ("guess-number", {"max_turn": 3}, "no option 'max_turn' .did you mean 'max_turns'"),
        ("guess-number", {"low": 5, "high": 5}, "high must be"),
        ("guess-number", {"near_miss": "false"}, "true or false"),
        ("teacher", {"skill": 2}, "from 0 to 1"),
        ("math-tools", {"operations": "^"}, "operations"),
        ("math-tools", {"tools": "abacus"}, "abacus"),
        ("collections:OrderedDict", {}, "no reset or step"),
    ],
)
def test_make_explains_what_is_wrong(name, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        make(name, **options)


def test_importing_is_light():
    code = "import sys, fastrl.envs; print({'torch', 'numpy', 'pydantic', 'gem'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
