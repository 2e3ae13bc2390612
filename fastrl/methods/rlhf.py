"""The three stages of RLHF in one run: SFT, a reward model on judged pairs, and RL against it.

Each of the first two is a run of its own in this run's folder, and is not run again once it has finished.
"""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fastrl.algorithms import Algorithm
from fastrl.config.base import traits
from fastrl.config.files import read_config
from fastrl.config.offline import OfflineSettings, RewardConfig, SftConfig
from fastrl.config.train import TrainConfig
from fastrl.data.demonstrations import read_demonstrations
from fastrl.demos.reviews import review_prompts, reviews
from fastrl.learner import Learner
from fastrl.methods.judged import Oracle, WinRate, pair_of
from fastrl.models.classifier import load_classifier
from fastrl.models.scratch import scratch_shape
from fastrl.rewards.judges.base import Pair
from fastrl.rewards.judges.labels import LabelStore
from fastrl.rewards.reward_model import RewardModel
from fastrl.rewards.scoring import Scorer
from fastrl.rollout import evaluation
from fastrl.run.folder import INPUTS, append_lines
from fastrl.run.inputs import pin
from fastrl.run.run import Run
from fastrl.train import offline, setup, tasks
from fastrl.train.examples import split
from fastrl.train.job import run_job
from fastrl.train.loop import Loop
from fastrl.train.parts import Activity, Evaluation, Evaluator, State
from fastrl.train.prompts import check_prompts
from fastrl.train.rollouts import HeldOutRewards
from fastrl.train.tasks import Task

JUDGED_AT_ONCE = 64  # a model's labels are stored batch by batch
# An early stage has all of the run's settings but these, which are about the RL stage and its data.
OF_THE_LAST_STAGE = {
    *("out", "model", "steps", "epochs", "learning_rate", "warmup_steps", "loss", "beta", "dtype"),
    *("data", "eval_data", "prompt_column", "answer_column"),
    *("eval_every", "keep_best", "save_dtype", "tensorboard", "wandb"),
}


def checked_task(config: TrainConfig) -> Task:
    if config.judge is None:
        raise ValueError("reward_pairs are labelled by a judge: name a --judge")
    if config.sft_steps and config.data and not config.sft_data:
        raise ValueError("with your own --data, give the demonstrations as --sft-data, or set --sft-steps 0")
    if scratch_shape(config.model):
        raise ValueError(f"{config.model} is made from an environment's words: name a pretrained --model")
    problems = review_prompts() if config.data is None else tasks.file_problems(config, config.data)
    return Task(*tasks.split(config, problems), None, None)


def rlhf_loop(config: TrainConfig, task: Task, algorithm: Algorithm | None, oracle: Oracle, run: Run) -> Loop:
    """Runs the stages before RL. In the loop the reward model pays, and the judge only evaluates."""
    _check_stages(config, task, run)
    earlier: dict[str, Any] = {}
    if config.sft_steps:
        earlier["sft"] = figures = _run_stage(_sft_config(config, task, run), run)
        config = config.model_copy(update={"model": str(run.path / "sft" / "model")})
        if figures["after"]:
            run.display.say(
                f"sft: held-out loss {figures['before']['loss']:.3f} -> {figures['after']['loss']:.3f}"
            )
    if not run.has("pairs.jsonl"):
        _label_pairs(config, task, oracle, run)
    earlier["queries"] = run.ranks.first(lambda: LabelStore(run.path / "pairs.jsonl").count(oracle.source))
    earlier["reward_model"] = figures = _run_stage(_reward_config(config, run), run)
    if figures["after"]:
        run.display.say(f"reward model: held-out accuracy {figures['after']['accuracy']:.1%}")

    scorer = Scorer([RewardModel(run.path / "reward" / "model", device=config.device)])
    loop = setup.rl_loop(config, task._replace(scorer=scorer), algorithm)
    assert isinstance(loop.evaluator, HeldOutRewards)
    # A classifier can score one answer. Any other judge compares it with the starting policy's.
    scores = str(config.judge).startswith("classifier:") and oracle.ask(
        lambda judge: hasattr(judge, "reward")
    )
    inner = loop.evaluator if scores else WinRate(loop.evaluator, oracle)
    return replace(loop, evaluator=JudgeAndKl(inner, oracle if scores else None, loop.learner, earlier))


def _check_stages(config: TrainConfig, task: Task, run: Run) -> None:
    """Finds what a later stage would fail on, before an earlier one is trained or labels are paid for."""
    inputs = tasks.inputs(config, task)
    if config.sft_steps and config.sft_data:
        examples = (replace(example, source="") for example in read_demonstrations(config.sft_data).kept)
        inputs["sft_data"] = f"the examples in {config.sft_data}", examples
    pin(run, inputs)
    if run.has("pairs.jsonl") and not run.has(INPUTS):  # of release 0.2.0, where they are the only record
        own = {ascii(problem.prompt) for problem in task.problems}
        lines = run.ranks.first((run.path / "pairs.jsonl").read_bytes).splitlines()
        if config.data and not all(ascii(json.loads(line)["prompt"]) in own for line in lines):
            raise ValueError(f"cannot resume {run.path}: the prompts in {config.data} have changed since")
    if config.reward_base and not run.has("reward/summary.json"):
        load_classifier(config.reward_base, config.seed)
    if config.sft_steps and not run.has("sft/summary.json"):
        setup.check_ahead(config, task)


@dataclass
class JudgeAndKl(Evaluator):
    inner: HeldOutRewards | WinRate
    classifier: Oracle | None
    learner: Learner
    earlier: dict[str, Any]  # what the summary should say of the stages before

    def evaluate(self, step: int, activity: Activity) -> Evaluation:
        episodes = self.inner.play(activity)
        figures = self.inner.score(episodes, activity)["result"]
        if not episodes:
            return {"result": {}, "rewards": []}
        # The other figures would grade the answers by the reward model, whose scale means nothing.
        kept = ("reward", "length", "truncated", "win_rate", "preference", "compared")
        result = {name: value for name, value in figures.items() if name in kept}
        if self.classifier:
            texts = [[t.info[key] for t in episodes] for key in ("prompt", "completion")]
            log_odds = self.classifier.ask(lambda judge: judge.reward(*texts))
            result["score"] = result["judge"] = torch.tensor(log_odds).sigmoid().mean().item()
        if self.learner.has_reference:  # an answer's mean log-ratio to the starting model, in nats
            logprobs = self.learner.logprobs
            log_ratio = (
                (logprobs(episodes) - logprobs(episodes, reference=True)).sum().item() if step else 0.0
            )
            result["kl"] = log_ratio / len(episodes)
        return {"result": result}

    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        return self.inner.compare({"rewards": []} | before, after) | self.earlier

    def state(self) -> State:
        return self.inner.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.inner.restore(state)


def _stage_config(kind: type[OfflineSettings], config: TrainConfig, run: Run, **own: Any) -> OfflineSettings:
    names = (kind.model_fields.keys() & TrainConfig.model_fields.keys()) - OF_THE_LAST_STAGE
    settings: dict[str, Any] = {name: getattr(config, name) for name in names}
    settings["train_dtype"] = config.training_precision
    return kind(**settings | own, out=str(run.path / kind.command))


def _sft_config(config: TrainConfig, task: Task, run: Run) -> OfflineSettings:
    if config.sft_data is None:
        rows = reviews(task.problems, config.sft_steps * config.sft_episodes + config.eval_size, config.seed)
        run.write("reviews.jsonl", lambda file: append_lines(file, rows))
    own = {"model": config.model, "data": config.sft_data or run.path / "reviews.jsonl"}
    rate = {"learning_rate": config.sft_learning_rate} if config.sft_learning_rate else {}
    stage = _stage_config(
        SftConfig, config, run, steps=config.sft_steps, batch_size=config.sft_episodes, **own, **rate
    )
    if config.sft_data:
        taught = split(read_demonstrations(stage.data), stage)[0]
        if leaked := tasks.leaks(task.held_out, (example.prompt for example in taught)):
            run.display.warn(f"sft_data teaches {len(leaked)} of the held-out prompts, such as {leaked[0]}")
    return stage


def _reward_config(config: TrainConfig, run: Run) -> OfflineSettings:
    own: dict[str, Any] = {"epochs": config.reward_epochs, "learning_rate": config.reward_learning_rate}
    if config.reward_base:  # which has other layers, and a chat template of its own
        own |= {"lora_targets": (), "chat_template_file": None, "chat_template_kwargs": {}}
    base = config.reward_base or config.model
    return _stage_config(RewardConfig, config, run, model=base, data=run.path / "pairs.jsonl", **own)


def _run_stage(config: OfflineSettings, run: Run) -> dict[str, Any]:
    kind, name = type(config), config.command
    if not run.has(f"{name}/summary.json"):
        if run.has(f"{name}/config.toml"):  # it goes on as it began
            free = {key: value for key, value in config if traits(kind, key).may_change}
            config = read_config(kind, run.path / name / "config.toml", free)
        run.display.activity(f"fastrl {name}")
        run.display.say(f"{name}: writing to {config.out}")
        run_job(
            config, run.ranks, lambda *_: offline.LOOPS[name](config), resume=True, quiet=True, stage_of=run
        )
    summary = json.loads(run.ranks.first((run.path / name / "summary.json").read_bytes))
    for reason, found in (summary["data"]["left_out"] | summary["data"]["changed"]).items():
        if found["count"]:
            run.display.say(f"{name}: {found['count']} of the rows counted as {reason}")
    return {key: summary[key] for key in ("before", "after", "steps", "data")}


def _label_pairs(config: TrainConfig, task: Task, oracle: Oracle, run: Run) -> None:
    """Writes two answers to each of some training prompts, with the judge's verdict on them."""
    pairs = _sample_pairs(config, task, run)
    labels: list[float | None] = []
    for first in range(0, len(pairs), JUDGED_AT_ONCE):
        run.display.activity("judging pairs", first, len(pairs))
        labels += oracle.compare(pairs[first : first + JUDGED_AT_ONCE])

    def write(file: Path) -> None:  # this run's alone: the file of labels may be shared
        store = LabelStore(file)
        for pair, label in zip(pairs, labels, strict=True):
            store.add(oracle.source, pair, label)

    run.write("pairs.jsonl", write)


def _sample_pairs(config: TrainConfig, task: Task, run: Run) -> Sequence[Pair]:
    order = random.Random(f"{config.seed} pairs").sample(task.problems, len(task.problems))
    local = setup.make_collector(config, setup.load_engine(config), task)
    check_prompts(config, local.engine, [*task.problems, *task.held_out])
    collector, count = setup.shared(local, run.ranks), config.reward_pairs
    pairs: list[Pair] = []
    for first in range(0, count, len(order)):  # a prompt that comes again needs other draws
        run.display.activity("sampling pairs", first, count)
        params = replace(setup.sampling_params(config, 2, config.temperature), seed=config.seed + first)
        answers = evaluation.episodes(collector, order[: count - first], params, lambda *_: None)
        for a, b in zip(answers[::2], answers[1::2], strict=True):
            pairs.append(pair_of(order[a.group], a, b.info["completion"]))
    return pairs
