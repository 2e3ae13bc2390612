import functools

import pytest
import tiny
import torch

pytest.importorskip("torchrl", reason="torchrl is not installed: run tests/peers.sh")

from torchrl.collectors.llm import LLMCollector
from torchrl.envs import check_env_specs
from torchrl.modules.llm import TransformersWrapper

from fastrl.envs import ChatEnv, Context, Env, Step, Transform
from fastrl.integrations.torchrl import EngineWrapper, EnvWrapper

MODEL, TOKENIZER = tiny.model(max_position_embeddings=1024), tiny.tokenizer()
wrapped = functools.partial(EnvWrapper, tokenizer=TOKENIZER)


class Countdown(Env):
    """Episodes of 1 to 3 turns. The longest is truncated, and its first turn is not scored."""

    def __init__(self):
        self.log, self.closed = [], 0

    def reset(self, seed=None):
        self.length = self.left = self.random.randint(1, 3)
        return str(self.left), {}

    def step(self, action):
        self.left -= 1
        reward = None if self.left == 2 else len(action) + 0.5
        last, long = not self.left, self.length == 3
        step = Step(str(self.left), reward, last and not long, last and long, {"length": self.length})
        self.log.append((action, step))
        return step

    def close(self):
        self.closed += 1


class Formatted(Env):
    def reset(self, seed=None):
        return Context("1, 2,"), {}

    def step(self, action):
        return Step(Context(f"<{action}>"), 1.0)


def policy(kind=EngineWrapper, **settings):
    torch.manual_seed(0)
    generate_kwargs = {"max_new_tokens": 3, "do_sample": True}
    return kind(MODEL, tokenizer=TOKENIZER, generate_kwargs=generate_kwargs, **settings)


def said(history):
    return [(m.role, m.content) for m in history.unbind(0) if m.role != "<none>"]


@pytest.mark.parametrize("mode", ["history", "text"])
@pytest.mark.parametrize(
    ("source", "batch_size"), [(Countdown(), ()), ("guess-number", 1), (Countdown, 3), ("teacher", (2,))]
)
def test_check_env_specs(source, batch_size, mode):
    env = wrapped(source, batch_size=batch_size, input_mode=mode, seed=0)
    check_env_specs(env, break_when_any_done="both")


@pytest.mark.parametrize("mode", ["history", "text"])
@pytest.mark.parametrize("kind", [EngineWrapper, TransformersWrapper])
def test_the_collector_gets_what_each_environment_said(kind, mode):
    env = wrapped(Countdown, batch_size=3, input_mode=mode, seed=0)
    actor = policy(kind, input_mode=mode)
    collector = LLMCollector(env, policy=actor, dialog_turns_per_batch=12, track_policy_version=True)
    batch = next(iter(collector))
    done = batch["next", "done"]
    assert (done.any(0) != done.all(0)).any()  # some are reset while others go on
    assert batch["next", "truncated"].any()
    for chat, turns in zip(env.chats, batch.unbind(0), strict=True):
        messages = []
        for (action, step), turn in zip(chat.env.log, turns.unbind(0), strict=True):
            messages = messages or [("user", str(step.info["length"]))]
            drawn = TOKENIZER.decode(turn["tokens", "response"], skip_special_tokens=True)
            assert action == drawn if kind is EngineWrapper else action.strip() == drawn.strip()
            assert turn["next", "reward"].item() == (step.reward or 0)
            assert turn["next", "scored"].item() == (step.reward is not None)
            assert turn["next", "terminated"].item() == step.terminated
            assert turn["next", "truncated"].item() == step.truncated
            assert turn["next", "info"] == step.info
            if mode == "history":
                assert said(turn["history", "prompt"]) == messages
            else:
                chat = [{"role": role, "content": content} for role, content in messages]
                text = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
                assert turn["text", "prompt"] == text
            messages = [] if step.done else [*messages, ("assistant", action), ("user", step.observation)]
    collector.shutdown()
    assert [chat.env.closed for chat in env.chats] == [1, 1, 1]


def test_a_finished_episode_waits_for_the_others():
    env = wrapped(Countdown, batch_size=3, input_mode="text", seed=0)
    env.rollout(5, policy(input_mode="text"), break_when_all_done=True, return_contiguous=False)
    turns = [len(chat.env.log) for chat in env.chats]
    assert turns == [chat.env.length for chat in env.chats]
    assert len(set(turns)) > 1


def test_a_turn_does_not_compute_the_earlier_ones_again(monkeypatch):
    actor, computed = policy(input_mode="text"), []
    runner = actor.engine._core.runner
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda plan: computed.append(plan.rows) or run(plan))
    turns = wrapped("teacher", batch_size=(), input_mode="text", seed=0).rollout(
        5, actor, return_contiguous=False
    )
    lengths = [len(turn["tokens", "full"]) for turn in turns.unbind(0)]
    assert len(lengths) == 5
    assert sum(computed) <= lengths[-1] + 4 * (16 + 3) < sum(lengths)  # at most a page and a reply again


def test_seeds():
    def targets(env):
        env.reset()
        return [chat.env.target for chat in env.chats]

    env = wrapped("guess-number", batch_size=6, seed=0)
    first = targets(env)
    assert len(set(first)) > 1
    assert targets(env) != first
    env.set_seed(0)
    assert targets(env) == first


def test_the_policy_is_told_of_tools():
    class Tools(Transform):
        tools = ({"type": "function", "function": {"name": "weigh", "parameters": {}}},)

    for mode in ("history", "text"):
        env = wrapped(ChatEnv(Countdown()).append_transform(Tools()), input_mode=mode)
        assert '"weigh"' in policy(input_mode=mode)(env.reset())[0]["text", "prompt"]


def test_a_formatted_context_goes_as_it_is():
    env = wrapped(Formatted(), batch_size=(), input_mode="text")
    data = env.reset()
    data["text", "full"] = data["text", "prompt"] + " 3<end>"
    assert env.step(data)["next", "text", "prompt"] == "< 3>"
    with pytest.raises(ValueError, match="use input_mode='text'"):
        wrapped(Formatted()).reset()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="a batch needs 2 environments"):
        wrapped(Countdown(), batch_size=2)
    with pytest.raises(ValueError, match="input_mode must be"):
        wrapped(Countdown, input_mode="tokens")
    env = wrapped(Countdown)
    with pytest.raises(ValueError, match="the policy wrote no"):
        env.step(env.reset())
