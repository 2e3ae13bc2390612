"""In a mixture of experts, the learner trains each token on the experts that the sampler chose."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from learner import batches
from learner.batches import assert_close, gradients

from fastrl import Learner, SamplingParams
from fastrl.chat import ChatFormat, Transcript
from fastrl.models.packing import pack
from fastrl.rollout.collector import Collector
from fastrl.types import Problem


def build(family="granitemoe", **options):
    return Learner(tiny.model(**tiny.FAMILIES[family]), tiny.tokenizer(), dtype="float32", **options)


def total(out):
    return out.logp.sum()


def routed(episode, layers=2, experts=7, top_k=3):
    """Choices that follow from the token and the layer, and not from any router."""
    choices = np.add.outer(np.add.outer(episode.token_ids[:-1], range(layers)), range(top_k)) % experts
    return replace(episode, routing=(choices.astype(np.int16),))


@pytest.mark.parametrize(("family", "experts", "top_k"), [("qwen3_moe", 5, 2), ("gpt_oss", 7, 3)])
def test_gradients_are_those_of_transformers_with_the_choices_forced(family, experts, top_k):
    theirs = batches.exact(tiny.model(**tiny.FAMILIES[family]))
    batch = [routed(episode, 2, experts, top_k) for episode in batches.episodes()]
    for episode in batch:
        layers = itertools.count()

        def forced(scores, *_, episode=episode, layers=layers, **__):
            chosen = torch.from_numpy(episode.routing[0][:, next(layers)]).long()
            chosen = torch.cat([chosen, chosen[-1:]])  # nothing is read of the last token
            return scores.gather(1, chosen), chosen

        with mock.patch("torch.topk", forced):
            batches.distributions(theirs, episode)[0].sum().backward()
    learner = build(family, micro_batch_tokens=40)
    with pytest.warns(RuntimeWarning, match="replay_routing=False"):
        assert learner.forward_backward(batch, total)["routing_mismatch"] > 0.5
    assert_close({name: x.cpu() for name, x in gradients(learner.model).items()}, gradients(theirs), 1e-3)


def test_what_is_not_to_replay_routes_for_itself():
    plain = batches.episodes()
    batch, learner = [*map(routed, plain)], build()
    own = learner.logprobs(plain)
    assert (learner.logprobs(batch) - own).abs().max() > 0.01
    torch.testing.assert_close(learner.logprobs(batch, reference=True), own)
    torch.testing.assert_close(build(trainable=False).logprobs(batch), own)
    declining = build(replay_routing=False)
    torch.testing.assert_close(declining.logprobs(batch), own)
    assert declining.forward_backward(batch, total)["routing_mismatch"] > 0.5
    assert "routing_mismatch" not in learner.forward_backward(plain, total)


def test_another_models_routing_is_refused():
    batch = [routed(episode, layers=3) for episode in batches.episodes()]
    with pytest.raises(ValueError, match=r"another model's.*replay_routing=False"):
        build().logprobs(batch)
    assert build(trainable=False).logprobs(batch).any()


def test_replay_narrows_the_gap_to_a_sampler_in_bfloat16():
    learner = build(engine_options={"dtype": "bfloat16"})
    problems = [Problem(text) for text in ("one", "and another")]
    episodes = Collector(learner.engine, None).first_replies(problems, SamplingParams(n=8, max_tokens=40))

    def gap(out):
        return (out.logp - out.sampler_logp).square().sum()

    replayed, own = learner.evaluate(episodes, gap), build(replay_routing=False).evaluate(episodes, gap)
    assert 0 < replayed["routing_mismatch"] < 0.1
    assert replayed["loss"] < own["loss"] / 2


def test_a_samplers_completions_bring_their_routing():
    learner = build()
    (group,) = learner.engine.generate(tiny.prompts(20), SamplingParams(n=3, max_tokens=9))
    assert learner.forward_backward(group, total)["routing_mismatch"] == 0


def test_each_branch_has_the_routing_of_its_last_turn():
    transcript = Transcript(ChatFormat(tiny.tokenizer()))
    for turn, context in enumerate(["ab", "abxc", "rewritten"]):
        transcript.observe(context)
        routing = np.full((len(transcript.context), 1, 1), turn, np.int16)
        transcript.act("x", tiny.tokenizer().encode("x"), [0.0], routing=routing)
    (batch,) = pack([transcript.trajectory(0, True, {})], 100)
    assert batch.routing.flatten().tolist() == [1] * 4 + [2] * (len(batch.tokens) - 4)
