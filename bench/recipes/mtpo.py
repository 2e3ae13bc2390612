"""MTPO beside single-turn and multi-turn RLHF on the teacher dialogue: who beats whom."""

import json
from statistics import fmean
from typing import Any

from bench.recipes import runs
from fastrl import Engine, SamplingParams
from fastrl.demos.teacher import TURNS, Teacher, prefer
from fastrl.envs.base import HELD_OUT_SEEDS, Info, Observation, Step
from fastrl.methods.judged import win_rate
from fastrl.rewards import FunctionJudge, Pair, Remembering
from fastrl.rollout import collect
from fastrl.train import RewardConfig, TrainConfig, load_config, reward, train

RECIPE = load_config("mtpo")
# As many replies in a step as the others train on.
SINGLE_TURN = {"env": f"{__file__}:OneReply", "env_args": RECIPE.env_args, "prompts_per_step": 80}
# The weight brings the reward model's scores to about the range of MTPO's, which the critic's settings suit.
MULTI_TURN = {"algorithm": "turn_ppo", "judge": None, "group_size": 2, "reward_weights": 0.2}
REWARD_MODEL = {"learning_rate": 1e-3, "batch_size": 16, "epochs": 1}


class OneReply(Teacher):
    """The scripted teacher's lesson up to some turn, then one reply of the policy and the student's."""

    def reset(self, seed: int | None = None) -> tuple[Observation, Info]:  # type: ignore[override]
        opening, info = super().reset(seed)
        messages = [{"role": "user", "content": opening}]
        for _ in range(self.random.randrange(TURNS)):
            line = self.demonstrate()
            answer = super().step(line).observation
            messages += [{"role": "assistant", "content": line}, {"role": "user", "content": answer}]
        return messages, info

    def step(self, action: str) -> Step:
        return super().step(action)._replace(terminated=True)


def lessons(model: str, seeds: range, samples: int, stream: int) -> list[Any]:
    params = SamplingParams(n=samples, max_tokens=RECIPE.max_tokens, seed=stream)
    engine = Engine.from_pretrained(model, dtype="float32")
    return [trajectory.info for trajectory in collect(engine, "teacher", seeds, params)]


def reward_model(start: str, seed: int, queries: int) -> dict[str, Any]:
    """From the judge's labels on as many pairs of the starting policy's lessons as MTPO asked about."""
    out = runs.folder("mtpo", "reward-model", seed)
    labels = out.with_name(f"labels-{seed}.jsonl")
    if not (out / "summary.json").exists():
        both = lessons(start, range(HELD_OUT_SEEDS, HELD_OUT_SEEDS + queries), 2, seed)
        pairs = zip(both[::2], both[1::2], strict=True)
        judge = Remembering(FunctionJudge(prefer), labels)
        judge.compare([Pair(a["prompt"], a["completion"], b["completion"]) for a, b in pairs])
    config = RewardConfig(model=start, data=str(labels), out=str(out), seed=seed, **REWARD_MODEL)
    return reward(config, resume=True, quiet=True)


def baseline(variant: str, start: str, seed: int, **settings: Any) -> dict[str, Any]:
    shared = RECIPE.model_dump() | {"model": start, "sft_steps": 0, "eval_size": 0, "eval_every": 0}
    config = TrainConfig(**shared | {"seed": seed, "out": str(runs.folder("mtpo", variant, seed))} | settings)
    return train(config, resume=True, quiet=True)


def experiment(seed: int) -> dict[str, Any]:
    summary, _ = runs.run("mtpo", "mtpo", seed)
    start = f"{summary['out']}/start"
    scorer = reward_model(start, seed, summary["queries"])
    single = baseline("single-turn", start, seed, **SINGLE_TURN)
    multi = baseline("multi-turn", start, seed, reward=f"model:{scorer['out']}/model", **MULTI_TURN)
    trained = {"single-turn RLHF": single, "multi-turn RLHF": multi, "MTPO": summary}
    models = {"start": start} | {name: f"{run['out']}/model" for name, run in trained.items()}
    held_out = {
        name: lessons(model, range(RECIPE.eval_size), 1, stream=1000 + index)
        for index, (name, model) in enumerate(models.items())
    }
    return {
        "eval_after": summary["eval_after"],
        "queries": {"MTPO": summary["queries"], "single-turn RLHF": single["queries"]},
        "reward_model_accuracy": scorer["eval_after"],
        "matrix": {a: {b: _beats(held_out[a], held_out[b]) for b in models} for a in models},
        "asks_first": {
            name: fmean("?" in x["completion"][0]["content"] for x in held_out[name]) for name in models
        },
        "success": {name: fmean(x["success"] for x in held_out[name]) for name in models},
        "curves": {"MTPO": _curve(summary), "multi-turn RLHF": _curve(multi)},
    }


def _beats(ours: list[Any], theirs: list[Any]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return win_rate([prefer(a["prompt"], a["completion"], b["completion"]) for a, b in pairs])


def _curve(summary: dict[str, Any], window: int = 10) -> list[float]:
    with open(f"{summary['out']}/metrics.jsonl") as file:
        success = [json.loads(line)["success"] for line in file]
    return [fmean(success[first : first + window]) for first in range(0, len(success), window)]


def main() -> None:
    results = [experiment(seed) for seed in runs.SEEDS]
    runs.record("mtpo", {"seeds": results})
    figure, (left, right) = runs.panels(2)
    curves = {
        name: [(range(10, 10 * len(r["curves"][name]) + 1, 10), r["curves"][name]) for r in results]
        for name in results[0]["curves"]
    }
    runs.draw(left, curves, xlabel="step", ylabel="turns understood / 4, in training")
    names = list(results[0]["matrix"])
    matrix = [[fmean(r["matrix"][a][b] for r in results) for b in names] for a in names]
    right.imshow(matrix, cmap="RdBu", vmin=-0.3, vmax=1.3, aspect="auto")
    for row, values in enumerate(matrix):
        for column, value in enumerate(values):
            right.text(column, row, f"{value:.2f}", ha="center", va="center")
    short = [name.replace(" ", "\n") for name in names]
    right.set(
        xticks=range(4), xticklabels=short, yticks=range(4), yticklabels=short, title="row beats column"
    )
    runs.save(figure, "mtpo")


if __name__ == "__main__":
    main()
