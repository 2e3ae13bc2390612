from pathlib import Path

import pytest

from fastrl.cli.isolation import isolating
from fastrl.train import TrainConfig
from fastrl.user_code.worker import worker_of

HANGS_ON_ONE_ROW = """
def hangs(answer, completion_ids):
    return [eval("9**9**9") if right == 3 else ids[0] / 300 for right, ids in zip(answer, completion_ids)]
"""


@pytest.mark.filterwarnings("always:fastrl. 4 episodes were lost")
def test_a_reward_that_holds_the_interpreter_lock_costs_a_run_one_group(train, read):
    Path("mine.py").write_text(HANGS_ON_ONE_ROW)
    result = train("--steps 1 --eval-size 0 --prompts-per-step 10 --reward-timeout 1", reward="mine.py:hangs")
    assert result.status == 0, result.err
    assert "4 episodes were lost, as reward function hangs hung or crashed (first on data.jsonl" in result.err
    episodes = read("run/episodes.jsonl")
    assert {(episode["reward"] is None, "error" in episode) for episode in episodes} <= {
        (True, True),
        (False, False),
    }
    assert read("run/metrics.jsonl")[0]["trained_tokens"] > 0


# The episodes of the fifth held-out seed freeze the process on their second turn, while FAULT exists.
PLAYERS = """
import http.client, json, os
from fastrl.envs import Env
from fastrl.serve import Endpoint

def maybe_freeze(seed):
    if seed == 4 and os.path.exists("FAULT"):
        eval("9**9**9")

class Talk(Env):
    def reset(self, seed=None):
        self.seed, self.turn = seed, 0
        return "go", {}

    def step(self, action):
        self.turn += 1
        if self.turn == 2:
            maybe_freeze(self.seed)
        return str(self.random.random()), action.token_ids[0] / 300, self.turn == 3, False, {}

def agent(endpoint: Endpoint, problem):
    _, _, host, path = endpoint.base_url.split("/", 3)
    connection, key = http.client.HTTPConnection(host), {"Authorization": f"Bearer {endpoint.api_key}"}
    for text in ("one", "two"):
        body = {"messages": [{"role": "user", "content": text}], "return_token_ids": True}
        connection.request("POST", f"/{path}/chat/completions", json.dumps(body), key)
        (choice,) = json.load(connection.getresponse())["choices"]
        maybe_freeze(problem.seed)
    return choice["token_ids"][0] / 300
"""


@pytest.mark.filterwarnings("always:fastrl. an episode was lost")
@pytest.mark.parametrize("player", ["--env mine.py:Talk", "--agent mine.py:agent --data data.jsonl"])
def test_an_environment_or_agent_that_holds_the_lock_costs_only_its_episode(fastrl, model, read, player):
    Path("mine.py").write_text(PLAYERS)
    line = f"eval --model {model} {player} --limit 6 --max-tokens 2 --temperature 1"
    assert fastrl(f"{line} --out whole.jsonl").status == 0
    Path("FAULT").touch()
    result = fastrl(f"{line} --env-timeout 3 --out hung.jsonl")
    assert result.status == 0, result.err
    whole, hung = ([(e["token_ids"], e["reward"]) for e in read(f"{n}.jsonl")] for n in ("whole", "hung"))
    assert [one == other for one, other in zip(whole, hung, strict=True)] == [n != 4 for n in range(6)]
    assert "the worker process was killed during" in read("hung.jsonl")[4]["error"]


@pytest.mark.parametrize(
    ("settings", "held"),
    [
        ({"env": "nim", "tasks": [{}, {"env": "mine.py:Talk"}]}, True),
        ({"env": "mine.py:Talk", "algorithm": "mine.py:ALGORITHM"}, False),
    ],
)
def test_the_worker_takes_the_code_of_all_stages_but_is_not_used_beside_an_algorithm(fastrl, settings, held):
    Path("mine.py").write_text(PLAYERS)
    with isolating(TrainConfig(**settings)):
        assert (worker_of("mine.py:Talk") is not None) == held
