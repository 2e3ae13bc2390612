import copy

import pytest
import tiny
import torch
from torch.testing import assert_close

pytest.importorskip("torchrl", reason="torchrl is not installed: run tests/peers.sh")

from tensordict import TensorDict, lazy_stack
from torchrl.collectors.llm import LLMCollector
from torchrl.data.llm import History
from torchrl.envs import StepCounter, Transform
from torchrl.envs.llm import ChatEnv
from torchrl.modules.llm import ChatHistory, Text, Tokens, TransformersWrapper
from torchrl.objectives.llm import GRPOLoss

from fastrl import Engine
from fastrl.integrations.torchrl import EngineWrapper

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
QUERIES = ["Hi", "And the other one?"]
MODEL, TOKENIZER = tiny.model(), tiny.tokenizer()


def wrapper(kind=EngineWrapper, model=MODEL, generate_kwargs=(), **settings):
    generate_kwargs = {"max_new_tokens": 4, **dict(generate_kwargs)}
    return kind(model, tokenizer=TOKENIZER, generate_kwargs=generate_kwargs, **settings)


def prompts(mode):
    def one(query):
        if mode == "history":
            return ChatHistory(prompt=History.from_chats([{"role": "user", "content": query}]))
        return Text(prompt=query) if mode == "text" else Tokens(prompt=torch.tensor(TOKENIZER.encode(query)))

    return lazy_stack([TensorDict({mode: one(query)}) for query in QUERIES])


def rows(data):
    return [row for part in data.unbind(0) for row in rows(part)] if data.batch_dims else [data]


def assert_sampled_from(model, row, temperature=1.0):
    prompt, response = row["tokens", "prompt"], row["tokens", "response"]
    seen, drawn = row["masks", "all_attention_mask"].split([len(prompt), len(response)])
    expected = tiny.logprobs(model, prompt[seen].tolist(), response[drawn].tolist(), temperature)
    expected = expected.gather(1, response[drawn, None])[:, 0].float()
    assert_close(row["log_probs", "response"][drawn], expected, **CLOSE)
    assert not row["log_probs", "response"][~drawn].any()


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("mode", ["history", "text", "tokens"])
def test_greedy_output_is_that_of_transformers_wrapper(mode, pad):
    settings = {"input_mode": mode, "pad_output": pad, "generate_kwargs": {"do_sample": False}}
    data = prompts(mode)
    ours, theirs = wrapper(**settings)(data), wrapper(TransformersWrapper, **settings)(prompts(mode))
    assert ours is data
    assert {*ours.keys()} == {*theirs.keys()}
    for mine, other in zip(rows(ours), rows(theirs), strict=True):
        for key in ["tokens", "masks"]:
            assert type(mine[key]) is type(other[key])
            assert mine[key].padded is pad
        for key in [("tokens", part) for part in ("prompt", "response", "full")]:
            assert_close(mine[key], other[key])
        assert_close(mine["masks", "all_attention_mask"], other["masks", "all_attention_mask"])
        # TransformersWrapper overwrites the first with 0.
        assert_close(mine["log_probs", "response"][1:], other["log_probs", "response"][1:], **CLOSE)
        assert_sampled_from(MODEL, mine)
    if mode != "tokens":  # their shorter row has padding in its text
        for part in ("prompt", "response", "full"):
            assert ours[1]["text", part] == theirs[1]["text", part]
    if mode == "history":
        assert ours["history"].full.role == theirs["history"].full.role == [["user", "assistant"]] * 2
        assert ours[1]["history"].response[0].content.strip() == theirs[1]["history"].response[0].content


@pytest.mark.parametrize(("mode", "pad"), [("history", False), ("text", True), ("tokens", True)])
def test_several_samples(mode, pad):
    stops = list(range(100))  # so that lengths differ
    settings = {"temperature": 0.7, "seed": 0, "eos_token_id": stops}
    policy = wrapper(input_mode=mode, pad_output=pad, num_samples=3, generate_kwargs=settings)
    data = prompts(mode)
    out = policy(data)
    assert out.shape == (2, 3)
    assert "masks" not in data
    assert len({int(row["log_probs", "full"].isfinite().sum()) for row in rows(out)}) > 1
    for index, row in enumerate(rows(out)):
        assert QUERIES[index // 3] in TOKENIZER.decode(row["tokens", "prompt"])
        assert mode == "tokens" or QUERIES[index // 3] in row["text", "prompt"]
        assert_sampled_from(MODEL, row, 0.7)
    assert not pad or out["tokens", "full"].shape[:2] == (2, 3)


def test_a_seed_repeats_the_run_but_not_the_call():
    def run():
        policy = wrapper(input_mode="text", generate_kwargs={"seed": 1})
        return [policy(prompts("text"))["text"].response for _ in range(2)]

    first, second = run()
    assert first != second
    assert run() == [first, second]


def test_dense_and_unbatched_input():
    policy = wrapper(input_mode="text", input_key="query", generate_kwargs={"do_sample": False})
    batch = policy(TensorDict(query=QUERIES, batch_size=[2]))
    assert_close(policy(TensorDict(query=QUERIES[1]))["tokens", "full"], batch[1]["tokens", "full"])


def test_padding_is_told_from_an_equal_end_token():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    policy = EngineWrapper(MODEL, tokenizer=tokenizer, input_mode="tokens", generate_kwargs={"max_tokens": 1})
    data = TensorDict(tokens=Tokens(prompt=torch.tensor([tiny.EOS, 7, tiny.EOS, 8])))
    assert policy(data.clone())["tokens", "prompt"].tolist() == [7, tiny.EOS, 8]
    data["attention_mask"] = torch.tensor([1, 1, 1, 0])
    assert policy(data)["tokens", "prompt"].tolist() == [tiny.EOS, 7, tiny.EOS]


class Ask(Transform):
    """Gives ChatEnv the query that it needs at each reset."""

    def _reset_env_preprocess(self, tensordict):
        data = TensorDict(batch_size=[2]) if tensordict is None else tensordict
        return data.set("query", ["Hi", "Ho"])  # its tokens mode takes only equal lengths

    def _reset(self, tensordict, tensordict_reset):
        return tensordict_reset


@pytest.mark.parametrize(("mode", "pad"), [("history", False), ("text", False), ("tokens", True)])
def test_under_torchrls_chat_env_and_collector(mode, pad):
    model = copy.deepcopy(MODEL)
    env = ChatEnv(input_mode=mode, batch_size=(2,), tokenizer=TOKENIZER)
    env = env.append_transform(Ask()).append_transform(StepCounter(2))
    policy = wrapper(model=model, input_mode=mode, pad_output=pad)
    collector = LLMCollector(env, policy=policy, dialog_turns_per_batch=4, track_policy_version=True)
    batches = iter(collector)
    for version, weights in enumerate([MODEL, tiny.model(seed=1), tiny.model(seed=2)]):
        if version == 1:  # trained in place
            model.load_state_dict(weights.state_dict())
            collector.update_policy_weights_()
        elif version == 2:  # trained elsewhere
            collector.update_policy_weights_(TensorDict.from_module(wrapper(TransformersWrapper, weights)))
        batch = next(batches)
        assert batch.shape == (2, 2)
        assert collector.policy_version == policy.engine.version == version
        for row in rows(batch):
            assert_sampled_from(weights, row)
        first, second = batch[0].unbind(0)
        if mode == "history":
            assert second["history"].prompt.content == first["history"].full.content
        elif mode == "text":
            assert second["text"].prompt == first["text"].full
        else:
            before, after = (
                row["tokens", "full"][row["masks", "all_attention_mask"]] for row in (first, second)
            )
            assert_close(after[: len(before)], before)
    collector.shutdown()


def test_grpo_loss_finds_a_fresh_sample_on_policy():
    torch.manual_seed(0)
    data = wrapper(input_mode="tokens", pad_output=True)(prompts("tokens"))
    data["advantage"] = torch.tensor([1.0, 3.0]).view(2, 1, 1)
    learner = TransformersWrapper(
        MODEL, tokenizer=TOKENIZER, input_mode="tokens", generate=False, pad_output=True
    )
    loss = GRPOLoss(learner, entropy_bonus=False)(data)
    assert_close(loss.loss_objective, torch.tensor(-2.0), **CLOSE)


def test_a_folder_and_a_bare_engine(tmp_path):
    assert_sampled_from(MODEL, EngineWrapper(tiny.save(tmp_path), input_mode="text")(prompts("text")[0]))
    engine, newer = Engine(MODEL, TOKENIZER), tiny.model(seed=1)
    policy = wrapper(model=engine, input_mode="text")
    with pytest.raises(RuntimeError, match="update_weights first"):
        policy.mark_weight_update()
    engine.update_weights(newer.named_parameters())
    policy.mark_weight_update()
    assert_sampled_from(newer, policy(prompts("text"))[0])


def test_bad_input_is_named():
    for settings, message in [
        ({"input_mode": "words"}, "input_mode must be"),
        ({"generate_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"generate_kwargs": {"n": 2}, "num_samples": 3}, "num_samples is 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrapper(**settings)
    with pytest.raises(ValueError, match="needs a tokenizer"):
        EngineWrapper(MODEL)
    with pytest.raises(ValueError, match="which is missing"):
        wrapper()(prompts("text"))
