"""The examples that join RL and language models in other ways, each on a tiny model."""

import importlib.util
import math
import random
from pathlib import Path

import pytest
import tiny
import torch

import fastrl


def example(name):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[1] / f"examples/{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


def logp(model, prompt, ids):
    return tiny.logprobs(model, prompt, ids)[range(len(ids)), ids].sum()


def test_the_planner_needs_both_the_model_and_the_values(folder):
    planner, tokenizer = example("skill_planner"), tiny.tokenizer()
    said = planner.language(fastrl.Engine.from_pretrained(folder, "float32"))("Help.", ("find the mop",))
    prompt = tokenizer.encode(planner.PROMPT.format("Help.") + " 1. find the mop 2.")
    expected = logp(tiny.model(), prompt, tokenizer.encode(" bring it to you")).item()
    assert math.log(said["bring it to you"]) == pytest.approx(expected, abs=1e-3)

    def knowing(instruction, steps):
        good = next(things for things, instructions in planner.NEEDS.values() if instruction in instructions)
        useful = ["you"] if steps else good
        return {skill: 1 if skill.split()[-1] in useful else 0.01 for skill in planner.SKILLS}

    success = planner.run(knowing, 0)["success"]
    assert success["both"] == 1
    assert success["model alone"] < 0.9


def test_the_reward_that_is_written_is_the_one_that_trains():
    writer, tokenizer, draws = example("reward_writer"), tiny.tokenizer(), random.Random(0)
    tokenizer.add_tokens([" +=", " -="])
    engine = fastrl.Engine(tiny.model(vocab_size=len(tokenizer), max_position_embeddings=2048), tokenizer)
    written = writer.write(engine, writer.TASK, 4, draws)
    for text, weights in written:
        terms = [line.split() for line in text.splitlines() if "step." in line]
        assert weights == {t[1][len("step.") : -1]: int(t[3][0] + t[4]) for t in terms}
    assert len({text for text, _ in written}) == 4

    good = dict(zip(writer.EVENTS, [9, -9, 5, -1, 1, -2], strict=True))
    counts, text, _ = writer.best_of([("dies", {"died_in_lava": 1}), ("good", good)], draws)
    assert (text, counts["won"], counts["died_in_lava"]) == ("good", 1, 0)
    assert [*writer.run(engine, 0, candidates=2, agents=1)["weights"]] == writer.EVENTS


def test_rl_improves_the_prompt_and_leaves_the_classifier_alone(folder, monkeypatch):
    search, tokenizer = example("prompt_search"), tiny.tokenizer()
    monkeypatch.setattr(search, "WORDS", ("a", "b"))
    rows = [{"sentence": f"film {i}", "label": i % 2} for i in range(8)]
    learner = fastrl.Learner.from_pretrained(folder, lora_rank=8, learning_rate=1e-2, dtype="float32")
    with monkeypatch.context() as patch:  # a tiny classifier hardly heeds its prompt
        patch.setattr(search, "margins", lambda _, prompts, rows: (torch.tensor(prompts) < 99).float())
        drawn, learnt = (search.search(learner, rows, 15, 32, learn, 0)[1] for learn in (False, True))
    assert learnt[-1] > max(drawn) + 0.1

    prompt = tokenizer.encode("Review: film 0. so")
    wrong = torch.stack([logp(tiny.model(), prompt, tokenizer.encode(word)) for word in "ab"]).softmax(0)[1]
    margin = search.margins(learner, [tokenizer.encode(" so")], rows[:1])
    assert margin.item() == pytest.approx(1 - 2 * wrong.item(), abs=1e-4)
    assert [*search.run(folder, rows, 0, 1, 2, 1)["accuracy"]] == ["fixed prompt", "random search", "RL"]


def test_ppo_learns_the_text_world(folder, monkeypatch):
    world = example("text_world")
    house = world.House(world.SEEN, random.Random(0))
    room = next(room for room, thing in house.things.items() if thing == house.goal)
    for action, reward in ((f" go to the {room}", 0), (f" take the {house.goal}", 1)):
        assert action in house.observe()[1]
        assert house.step(action) == reward
    assert not {*world.SEEN} & {*world.UNSEEN}
    assert len(world.run(folder, 0, steps=1, houses=2, tests=2)["success on unseen nouns"]) == 3

    # A tiny model cannot learn to read in seconds, but it can learn one house.
    monkeypatch.setattr(world, "ROOMS", [*"xyz"])  # of one length, or it would try only the shortest
    monkeypatch.setattr(world, "House", lambda *_, new=world.House: new([*"12345"], random.Random(0)))
    learner = fastrl.Learner.from_pretrained(folder, learning_rate=1e-3, value_head=True)
    curve = world.train(learner, 15, 16, None)
    assert curve[0] < 0.5
    assert sum(curve[-3:]) / 3 > 0.8


def test_the_proposer_learns_to_set_what_can_just_be_solved(folder, monkeypatch):
    play, tokenizer = example("self_play"), tiny.tokenizer()
    learner = fastrl.Learner.from_pretrained(folder, lora_rank=8, learning_rate=1e-2, dtype="float32")
    right = logp(tiny.model(), tokenizer.encode(play.EXAMPLES + "3-12="), tokenizer.encode("-9\n"))
    assert math.log(play.accuracy(learner, ["3-12"])) == pytest.approx(right.item(), abs=1e-3)
    assert len(play.run(folder, 0, budget=100, tests=4)["accuracy"]) == 4

    # A tiny model writes few sums and solves none. Here any text is a problem, and its first mark decides.

    def solve(learner, problems, draws, n, real=play.solve):
        rates = torch.tensor([0.25 if problem[0] in "123" else problem[0] in "456" for problem in problems])
        return real(learner, problems, draws, n=n)[0], (torch.arange(n) < n * rates[:, None]).float()

    monkeypatch.setattr(play, "PROBLEM", play.re.compile(".+"))
    monkeypatch.setattr(play, "answer", str)
    monkeypatch.setattr(play, "solve", solve)
    learnt = play.train(learner, "learnt", [], 5000, random.Random(0))
    frozen = play.train(learner, "frozen", [], 1500, random.Random(0))
    assert learnt > frozen + 0.2
