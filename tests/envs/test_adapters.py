import importlib.util
import os
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny

from fastrl.envs import ChatEnv, Context, make
from fastrl.envs.adapters import evaluated, global_random
from fastrl.envs.adapters.evaluated import harmless
from fastrl.envs.adapters.grader import Grader, GraderError
from fastrl.envs.tools import Outage, sandbox
from fastrl.user_code import outages

EASY = "game:GuessTheNumber-v0-easy"


@pytest.fixture(scope="module")
def gem():
    if not importlib.util.find_spec("gem"):
        pytest.skip("gem-llm is not installed; tests/peers.sh installs it")
    make(f"gem:{EASY}")
    return importlib.import_module("gem")


@pytest.fixture(scope="module")
def rg():
    return pytest.importorskip("reasoning_gym", reason="tests/peers.sh installs reasoning-gym")


def play(env, seed, actions):
    steps = [env.reset(seed)]
    for action in actions:
        steps.append(tuple(env.step(action)))
        if steps[-1][2] or steps[-1][3]:
            break
    return steps


def test_our_guess_number_pays_as_gems_does(gem):
    for seed in range(300):
        moves = random.Random(-seed - 1000).choices([*(f"\\boxed{{{n}}}" for n in range(1, 13)), "pass"], k=4)
        ours = play(make("guess-number", high=10, max_turns=4), seed, moves)
        theirs = play(gem.make(EASY), seed, moves)
        adapted = play(make(f"gem:{EASY}"), seed, moves)
        assert [s[1:4] for s in ours[1:]] == [s[1:4] for s in theirs[1:]] == [s[1:4] for s in adapted[1:]]
        assert ours[-1][4]["success"] == adapted[-1][4]["success"]


@pytest.mark.parametrize("wrapper", ["concat", "concat_with_action", "concat_chat", "concat_chat_on_reset"])
def test_observation_wrappers_give_gems_own_context(gem, wrapper):
    from gem.wrappers.wrapper_factory import WRAPPER_FACTORY

    options = {"tokenizer": tiny.tokenizer(), "max_history_length": 2}
    moves = ["\\boxed{11}"] * 4
    theirs = play(WRAPPER_FACTORY[wrapper](gem.make(EASY), **options), 3, moves)
    ours = play(ChatEnv(make(f"gem:{EASY}", wrappers=f"{wrapper},episode_tracking", **options)), 3, moves)
    assert [step[0] for step in ours] == [step[0] for step in theirs]
    assert all(isinstance(step[0], Context) for step in ours)
    assert ours[-1][4]["step_counter"] == 4


def test_interleaved_episodes_match_gem_played_alone(gem):
    name, moves = (
        "game:Game2048-v0-easy",
        [f"\\boxed{{{move}}}" for move in ["left", "down", "right", "up"] * 2],
    )
    alone = [[step[-1]["suffix"].strip() for step in play(gem.make(name), seed, moves)] for seed in range(4)]
    before, together = (random.getstate(), np.random.get_state()[1].tolist()), threading.Barrier(4)

    def in_step():
        for move in moves:
            together.wait(60)
            yield move

    with ThreadPoolExecutor(4) as pool:
        episodes = list(pool.map(lambda seed: play(make(f"gem:{name}"), seed, in_step()), range(4)))
    for steps, boards in zip(episodes, alone, strict=True):
        assert all(board in step[0] for step, board in zip(steps, boards, strict=True))
    assert len(set(map(tuple, alone))) == 4
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_hung_holder_of_the_global_generators_does_not_stop_others(monkeypatch):
    monkeypatch.setattr(global_random, "PATIENCE_SECONDS", 0.05)
    with global_random.GlobalRandom().lent(1), global_random.GlobalRandom().lent(2):
        assert random.random() == random.Random(2).random()


def test_gems_python_tool_runs_only_when_allowed(gem):
    with pytest.raises(ValueError, match="allow_unsafe"):
        make(f"gem:{EASY}", wrappers="python_tool")
    env = make(f"gem:{EASY}", wrappers="python_tool,concat_with_action", allow_unsafe=True)
    context, reward, terminated, *_ = play(env, 2**62, ["<python>print(6 * 7)</python> and more"])[-1]
    assert "result: 42" in context
    assert "and more" not in context
    assert (reward, terminated) == (pytest.approx(0.3), False)


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("gem:game:GuessTheNumber-v0-esy", {}, EASY),
        (f"gem:{EASY}", {"max_turn": 3}, "no option 'max_turn'"),
        (f"gem:{EASY}", {"wrappers": "concatenate"}, "no wrapper"),
        (f"gem:{EASY}", {"wrappers": "concat_chat"}, "tokenizer"),
        ("reasoning-gym:chainsum", {}, "chain_sum"),
        ("reasoning-gym:chain_sum", {"terms": 2}, "min_terms"),
        ("reasoning-gym:chain_sum", {"min_terms": 9, "max_terms": 2}, "max_terms must be"),
    ],
)
def test_mistakes_are_explained(gem, name, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        make(name, **options)


@pytest.mark.parametrize(
    "name", ["chain_sum", "countdown", "pool_matrix", "spiral_matrix", "simple_integration"]
)
def test_reasoning_gym_asks_and_scores_as_it_does_itself(rg, name):
    env = make(f"reasoning-gym:{name}")
    for seed in range(3):
        dataset = rg.create_dataset(name, size=1, seed=seed)
        entry = dataset[0]
        assert env.reset(seed)[0].startswith(entry["question"].strip())
        right = entry["answer"]
        for text in env.demonstrate(), f"<think>0</think>{right}", f"So \\boxed{{{right}}}.":
            assert env.step(text)[1:] == (1, True, False, {"success": True})
        assert env.step("<answer>1</answer>").reward == dataset.score_answer("1", entry) < 1


@pytest.mark.parametrize("name", ["countdown", "puzzle24", "spiral_matrix", "n_queens", "string_insertion"])
def test_verifiers_that_evaluate_answers_are_given_no_code(rg, name, tmp_path):
    env = make(f"reasoning-gym:{name}")
    env.reset(0)
    assert env.step(f"open({str(tmp_path / 'made')!r}, 'w').close()").reward == 0
    assert not list(tmp_path.iterdir())
    through_gem = make(f"gem:rg:{name}") if importlib.util.find_spec("gem") else env
    through_gem.reset(0)
    assert through_gem.step(f"\\boxed{{open({str(tmp_path / 'made')!r}, 'w').close()}}").reward == 0
    assert not list(tmp_path.iterdir())


def test_gems_reasoning_gym_scores_an_honest_answer(gem, rg):
    env = make("gem:rg:countdown")
    env.reset(0)
    assert env.step(f"\\boxed{{{env.env.data['answer']}}}").reward == 1


@pytest.mark.parametrize(
    ("name", "answer"), [("prime_factorization", "2 * 3"), ("boxnet", "0"), ("game_of_life", "{}")]
)
def test_an_answer_that_a_verifier_cannot_read_is_wrong_unless_it_can_read_none(rg, name, answer):
    env = make(f"reasoning-gym:{name}")
    env.reset(5)
    with pytest.raises((ValueError, TypeError, KeyError, IndexError, AttributeError)):
        env.dataset.score_answer(answer, env.entry)
    assert env.step(f"<answer>{answer}</answer>")[1:] == (0, True, False, {"success": False})
    env.dataset.score_answer = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        env.step(answer)


@pytest.fixture
def _sandbox():
    try:
        sandbox.probed_sandbox()
    except sandbox.NoSandbox as reason:
        pytest.skip(str(reason))


@pytest.mark.usefixtures("_sandbox")
def test_every_verifier_that_evaluates_is_sandboxed_and_scores_as_before(rg, monkeypatch, tmp_path):
    monkeypatch.setattr(evaluated, "harmless", lambda _: True)  # the sandbox must hold without the filter
    names = [name for name, (kind, _) in rg.factory.DATASETS.items() if evaluated.prepare(kind)]
    assert {"countdown", "puzzle24", "n_queens", "polynomial_multiplication"} < set(names)
    for name in names:
        dataset = rg.create_dataset(name, size=1, seed=1)
        entry = dataset[0]
        for answer in entry["answer"], "1":
            assert evaluated.guarded_score(dataset, answer, entry) == dataset.score_answer(answer, entry)
        assert evaluated.guarded_score(dataset, f"open({str(tmp_path / 'made')!r}, 'w')", entry) < 0.1
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("_sandbox")
def test_a_grader_outlives_its_answers_and_the_thread_that_made_it():
    with ThreadPoolExecutor(1) as pool:
        grader = pool.submit(Grader, "json", "").result()
    assert grader.score(eval, "9**9**9", seconds=0.2) is None
    assert grader.score(os._exit, 0, seconds=9) is None
    with pytest.raises(GraderError, match="FileNotFoundError"):
        grader.score(open, __file__, seconds=9)
    assert grader.score(eval, "print(7) or 0.5", seconds=9) == 0.5
    grader.close()


def test_without_a_sandbox_a_grader_warns_and_still_has_its_limit(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(RuntimeWarning, match="json evaluates the model's answers.*not installed"):
        grader = Grader("json", "")
    assert [grader.score(eval, text, seconds=0.2) for text in ("9**9**9", "1")] == [None, 1]
    grader.close()


@pytest.mark.filterwarnings("ignore:fastrl. gem evaluates")
def test_gems_math_grader_runs_in_the_graders_process(gem):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"problem": "Half?", "question": "Half?", "answer": "\\frac{1}{2}"}])
    env = make("gem:math:GSM8K", dataset=rows)
    env.reset(0)
    answers = ["0.5", "\\frac{2}{4}", "3", "9^{9^{9^9}}", "1/2"]
    assert [env.step(f"\\boxed{{{answer}}}").reward for answer in answers] == [1, 1, 0, 0, 1]
    env.close()


def test_gems_search_does_not_show_the_model_an_outage(gem, monkeypatch):
    from gem.tools.search_tool import SearchTool
    from gem.tools.tool_env_wrapper import ToolEnvWrapper

    monkeypatch.setattr(outages, "_sleep", (pauses := []).append)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        search = SearchTool(search_url=f"http://127.0.0.1:{closed.getsockname()[1]}")
        env = make(f"gem:{EASY}", wrappers=[lambda inner: ToolEnvWrapper(inner, [search]), "concat"])
        env.reset(0)
        with pytest.raises(Outage, match="GEM's search"):
            env.step("<search>pears</search>")
    assert len(pauses) == 5


def test_only_literals_and_small_arithmetic_are_evaluated():
    fine = [
        "(3 + 4)*5/2",
        "3*4 = 12",
        "[['Q', '_']]",
        "1 2 3",
        "ABCD",
        "-Integral(x*cos(x), x)",
        "2*x**(3/2) + exp(3*x + 1)*(x + 1)**4 + C",
    ]
    huge = ["9**9**9", "9999999!", "[0]*9999999999", "1<<9999999999", "1e999999999", "exp(exp(exp(99)))"]
    code = ["[0 for a.b in [1]]", "entry['answer']", "oracle_answer", "f(1)", "sin('1')", "-" * 9000 + "1"]
    assert [answer for answer in fine + huge + code if harmless(answer)] == fine
