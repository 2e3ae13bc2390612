import itertools
import re
from statistics import fmean
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.demos.teacher import STYLES, prefer
from fastrl.demos.two_hop import HELD_OUT, jobs
from fastrl.envs import ChatEnv, make
from fastrl.rewards import RewardError
from fastrl.types import Problem

GAMES = ["guess-number", "mastermind", "nim", "teacher", "math-tools"]


def play(name, seed, actions=None, **options):
    chat = ChatEnv.of(make(name, **options))
    chat.reset(seed)
    rewards = []
    for action in actions or iter(chat.demonstrate, None):
        messages, reward, terminated, truncated, info = chat.step(action)
        rewards.append(reward)
        if terminated or truncated:
            return SimpleNamespace(messages=messages, rewards=rewards, success=info["success"], env=chat.env)
    raise AssertionError("the episode did not end")


@pytest.mark.parametrize("name", GAMES)
def test_the_scripted_player_wins_and_its_game_replays(name):
    for seed in range(40):
        game = play(name, seed)
        actions = [message["content"] for message in game.messages if message["role"] == "assistant"]
        assert game.success == 1
        assert play(name, seed, actions).messages == game.messages


@pytest.mark.parametrize("name", GAMES)
def test_an_unskilled_player_makes_valid_moves_and_leaves_room_to_learn(name):
    options = {"math-tools": {"tool_rate": 0}, "guess-number": {"skill": 0, "max_turns": 5}}
    games = [play(name, seed, **options.get(name, {"skill": 0})) for seed in range(200)]
    assert 0 < fmean(game.success for game in games) < 0.4
    assert min(min(game.rewards) for game in games) == 0


@pytest.mark.parametrize("name", GAMES)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text() | st.sampled_from(["9" * 5000, "-1", "\\boxed{", "²", "1", "123"]), min_size=1))
def test_any_text_is_survived(name, actions):
    play(name, 0, itertools.islice(itertools.cycle(actions), 25))


def test_bisection_takes_the_known_number_of_turns():
    games = [play("guess-number", seed, high=50, max_turns=50) for seed in range(400)]
    turns = {game.env.target: len(game.rewards) for game in games}
    assert (len(turns), fmean(turns.values()), max(turns.values())) == (50, 4.86, 6)
    assert play("guess-number", 0, ["13"], max_turns=1, near_miss=False, high=100).rewards == [0]


@pytest.mark.parametrize(
    "text", ["7", "From 1-20, I guess **7**.", "\\boxed{7} of 20", "<think>3</think> 7", "6-7"]
)
def test_guesses_are_read_leniently(text):
    assert play("guess-number", 0, [text], max_turns=1).env.guesses == [7]


def test_mastermind_counts_repeated_digits_once():
    env = make("mastermind", length=4, colors=6)
    env.reset(0)
    env.code = "1123"
    replies = [env.step(guess)[0] for guess in ("1111", "Try 2: 3, 2, 1, 1.", "\\boxed{1 3 1 5}", "12")]
    assert replies == [
        "2 exact, 0 misplaced.",
        "0 exact, 4 misplaced.",
        "1 exact, 2 misplaced.",
        "That is no code.",
    ]


def test_a_perfect_nim_opponent_punishes_one_mistake_and_no_fewer():
    for seed in range(20):
        assert play("nim", seed, opponent_skill=1).success
        env = make("nim", opponent_skill=1)
        env.reset(seed)
        step = env.step(str(env.stones % 4 % 3 + 1))
        while not step.terminated:
            step = env.step(env.demonstrate())
        assert (step.reward, step.info["success"]) == (0, False)
    assert play("nim", 0, ["4"]).rewards == [-0.1]


def test_asking_first_beats_trying_each_style_and_the_judge_agrees():
    lines = [line for line, _ in STYLES.values()]
    by_style = {play("teacher", seed).env.style: seed for seed in range(40)}
    tried = []
    for style, seed in by_style.items():
        found = list(STYLES).index(style)
        asking, trying = play("teacher", seed), play("teacher", seed, lines[:found] + [lines[found]] * 5)
        assert asking.rewards == [0, 0.2, 0.2, 0.2, 0.2]
        tried.append(sum(trying.rewards))
        chance = prefer([], asking.messages, trying.messages)
        assert (chance > 0.5, chance < 0.5) == (found > 1, found < 1)
        assert chance + prefer([], trying.messages, asking.messages) == pytest.approx(1)
    assert fmean(tried) == pytest.approx(0.6)
    assert play("teacher", 0, rewards=False).rewards == [0] * 5


def test_the_teacher_gains_nothing_by_listing_styles_or_speaking_for_the_student():
    everything = " ".join(line for line, _ in STYLES.values())
    assert fmean(play("teacher", seed, [everything] * 5).success for seed in range(50)) < 0.4
    assert (
        play("teacher", 0, ["Do you prefer pictures or stories?"] * 5)
        .messages[2]["content"]
        .startswith("I like")
    )
    assert prefer([], play("teacher", 0, ["I get it!"] * 5).messages, []) == 0.5


@pytest.mark.parametrize("operation", "+-*/")
def test_generated_arithmetic_is_graded_rightly(operation):
    for seed in range(10):
        env = make("math-tools", digits=2, operations=operation)
        answer = int(eval(env.reset(seed)[0][0]["content"][len("What is ") : -1]))
        for text, reward in (f"So it is {answer:,}.", 1), (f"\\boxed{{{answer}}}", 1), (str(answer + 1), 0):
            assert play("math-tools", seed, [text], digits=2, operations=operation).rewards == [reward]


@pytest.mark.parametrize("name", ["dataset", "math-tools"])
def test_questions_come_from_the_file_or_the_trainer(name, tmp_path):
    path = tmp_path / "sums.csv"
    path.write_text("question,answer\none,1\ntwo,2\n")
    games = [play(name, seed, ["It is 2."], data=path) for seed in range(10)]
    assert {(game.messages[0]["content"], game.success) for game in games} == {("one", False), ("two", True)}
    path.write_text("question,answer\nthree,3\n")
    assert [m["content"] for m in play(name, 0, data=path).messages] == ["three", "3"]

    chat = ChatEnv.of(make(name))
    assert chat.takes_problems
    chat.reset(0, Problem([{"role": "user", "content": "half"}], {"answer": "1/2"}))
    assert chat.step("0.5")[1:3] == (1, True)
    with pytest.raises(ValueError, match="line 3 has no answer"):
        chat.reset(0, Problem("q", source="line 3"))


def test_a_data_set_takes_any_reward_function():
    env = make("dataset", reward=lambda completions, width, **_: [len(completions[0]) / width[0]])
    env.reset(problem=Problem("q", {"width": 8}))
    assert env.step("ab").reward == 0.25
    env.reset(problem=Problem("q", {"width": 0}))
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        env.step("ab")
    with pytest.raises(ValueError, match="needs data"):
        env.reset(0)


def search(query):
    return f'<tool_call>{{"name": "search", "arguments": {{"query": "{query}"}}}}</tool_call>'


@pytest.mark.parametrize("seed", [*range(15), *range(2**20, 2**20 + 15)])
def test_two_hop_shows_its_answer_only_after_the_searches_that_it_needs(seed):
    chat = make("two-hop")
    messages, _ = chat.reset(seed)
    asked, answer = chat.env.question, chat.env.job.city
    assert (chat.env.job in jobs()[:HELD_OUT]) == (seed < 2**20)
    for query in asked.searches:
        assert not re.search(rf"\b{answer}\b", " ".join(message["content"] for message in messages))
        assert query in messages[-1]["content"]
        messages, reward, *_ = chat.step(search(query))
        assert reward == 0
    assert answer in messages[-1]["content"]
    assert chat.step(f"It is {answer}.")[1] == pytest.approx(1 - 0.2 * len(asked.searches))

    wrong = chat.env.job.firm
    assert play("two-hop", seed, [search(wrong), wrong]).rewards == [0, 0]
    assert play("two-hop", seed, [f"{answer}, or {wrong}"]).rewards == [0]
