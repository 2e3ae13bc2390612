"""The stages before RL. Each leaves its result in the run folder, and is not run again once it has."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastrl.envs.data.demonstrations import read_demonstrations
from fastrl.envs.data.problems import _identity, hold_out
from fastrl.models.loading import load_model
from fastrl.models.scratch import scratch_shape
from fastrl.rewards.judges.base import Pair
from fastrl.rewards.judges.labels import LabelStore
from fastrl.rewards.judges.loading import load_judge
from fastrl.rewards.judges.person import PersonJudge
from fastrl.rewards.reward_model import RewardModel
from fastrl.rewards.scoring import Scorer
from fastrl.rollout import evaluation
from fastrl.train import run_folder, setup, tasks
from fastrl.train.config import TrainConfig
from fastrl.train.job import run_job
from fastrl.train.judged.queries import Oracle, pair_of
from fastrl.train.judged.setup import GivenJudge, _as_judge
from fastrl.train.offline.classifier import load_classifier
from fastrl.train.offline.config import OfflineSettings, RewardConfig, SftConfig
from fastrl.train.offline.loop import split
from fastrl.train.offline.reward import reward
from fastrl.train.offline.sft import sft
from fastrl.train.progress import Display
from fastrl.train.rlhf.loop import RlhfLoop
from fastrl.train.rlhf.reviews import review_prompts, reviews
from fastrl.train.run_folder import RunFolder
from fastrl.train.tasks import Task

SHARED = {
    *("seed", "device", "chat_template", "eval_size", "save_every"),
    *("micro_batch_tokens", "activation_checkpointing"),
}
JUDGED_AT_ONCE = 64  # a model's labels are stored batch by batch


def train_rlhf(config: TrainConfig, given: GivenJudge, *, resume: bool, quiet: bool) -> dict[str, Any]:
    if config.judge is None:
        raise ValueError("reward_pairs are labelled by a judge: name a --judge")
    if config.sft_steps and config.data and not config.sft_data:
        raise ValueError("with your own --data, give the demonstrations as --sft-data, or set --sft-steps 0")
    if scratch_shape(config.model):
        raise ValueError(f"{config.model} is made from an environment's words: name a pretrained --model")
    if config.reward_base and not resume:  # a wrong name should not surface once the labels are paid for
        load_classifier(config.reward_base, config.seed)
    task, shared = _make_task(config), LabelStore(config.labels) if config.labels else None
    by_name = given is None or isinstance(given, str)
    judge = load_judge(config.judge, device=config.device) if by_name else _as_judge(given)

    def build(run: RunFolder, display: Display) -> RlhfLoop:
        oracle = Oracle(judge, run.path / "labels.jsonl" if shared is None else shared)
        return _make_loop(config, task, oracle, run, display)

    try:
        return run_job(config, build, resume=resume, quiet=quiet, by_flags=by_name)
    finally:
        if by_name and isinstance(judge, PersonJudge):
            judge.close()


def _make_task(config: TrainConfig) -> Task:
    problems = review_prompts() if config.data is None else tasks.file_problems(config, config.data)
    training, held_out = (
        hold_out(problems, config.eval_size, config.seed) if config.eval_size else (problems, [])
    )
    return Task(training, held_out, None, None)


def _make_loop(config: TrainConfig, task: Task, oracle: Oracle, run: RunFolder, display: Display) -> RlhfLoop:
    chain, earlier = _Chain(config, task, run, display), dict[str, Any]()
    if config.sft_steps:
        earlier["sft"] = figures = chain.fine_tune()
        config = config.model_copy(update={"model": str(run.path / "sft" / "model")})
        if figures["after"]:
            display.say(
                f"sft: held-out loss {figures['before']['loss']:.3f} -> {figures['after']['loss']:.3f}"
            )
    if not (run.path / "pairs.jsonl").is_file():
        chain.label(config, oracle)
    earlier["queries"] = LabelStore(run.path / "pairs.jsonl").count(oracle.judge.source)
    earlier["reward_model"] = figures = chain.model_the_judge(config.reward_base or config.model)
    if figures["after"]:
        display.say(f"reward model: held-out accuracy {figures['after']['accuracy']:.1%}")
    scorer = Scorer([RewardModel(run.path / "reward" / "model", device=config.device)])
    return RlhfLoop(config, task._replace(scorer=scorer), oracle, earlier)


class _Chain:
    def __init__(self, config: TrainConfig, task: Task, run: RunFolder, display: Display) -> None:
        self.config, self.task, self.run, self.display = config, task, run, display

    def fine_tune(self) -> dict[str, Any]:
        config, data = self.config, self.config.sft_data
        if data is None:
            count = config.sft_steps * config.sft_episodes + config.eval_size
            rows = reviews(self.task.problems, count, config.seed)
            self.run.replace("reviews.jsonl", lambda file: run_folder.append_lines(file, rows))
            data = str(self.run.path / "reviews.jsonl")
        settings = {"model": config.model, "steps": config.sft_steps, "batch_size": config.sft_episodes}
        settings |= config.model_dump(include={"lora_rank", "lora_alpha", "lora_targets"})
        if config.sft_learning_rate:
            settings["learning_rate"] = config.sft_learning_rate
        if config.sft_data:
            self._warn_of_leak(SftConfig(data=data, seed=config.seed, eval_size=config.eval_size))
        return self._stage(sft, SftConfig, data=data, **settings)

    def _warn_of_leak(self, stage: SftConfig) -> None:
        taught = {ascii(_identity(e.prompt)) for e in split(read_demonstrations(stage.data), stage)[0]}
        if leaked := [p.source for p in self.task.held_out if ascii(_identity(p.prompt)) in taught]:
            self.display.warn(f"sft_data teaches {len(leaked)} of the held-out prompts, such as {leaked[0]}")

    def label(self, policy: TrainConfig, oracle: Oracle) -> None:
        """Two answers to each of some training prompts, and the judge's verdict on them."""
        problems, count = self.task.problems, policy.reward_pairs
        order = random.Random(f"{policy.seed} pairs").sample(problems, len(problems))
        chosen = [order[index % len(order)] for index in range(count)]
        collector = setup.make_collector(policy, load_model(policy.model, "auto"), None)
        setup.check_prompts(collector, [*problems, *self.task.held_out])
        pairs: list[Pair] = []
        for first in range(0, count, len(order)):  # a prompt that comes again needs other draws
            self.display.activity("sampling pairs", first, count)
            params = setup.sampling_params(
                policy.model_copy(update={"seed": policy.seed + first}), 2, policy.temperature
            )
            answers = evaluation.episodes(
                collector, chosen[first : first + len(order)], params, lambda *_: None
            )
            pairs += [
                pair_of(order[a.group], a, b.info["completion"])
                for a, b in zip(answers[::2], answers[1::2], strict=True)
            ]
        labels: list[float | None] = []
        for first in range(0, count, JUDGED_AT_ONCE):
            self.display.activity("judging pairs", first, count)
            labels += oracle.remembering.compare(pairs[first : first + JUDGED_AT_ONCE])

        def write(file: Path) -> None:  # this run's alone: the file of labels may be shared
            store = LabelStore(file)
            for pair, label in zip(pairs, labels, strict=True):
                store.add(oracle.judge.source, pair, label)

        self.run.replace("pairs.jsonl", write)

    def model_the_judge(self, base: str) -> dict[str, Any]:
        data, config = str(self.run.path / "pairs.jsonl"), self.config
        settings = {"epochs": config.reward_epochs, "learning_rate": config.reward_learning_rate}
        return self._stage(reward, RewardConfig, model=base, data=data, **settings)

    def _stage(self, job: Callable[..., object], kind: type[OfflineSettings], **own: Any) -> dict[str, Any]:
        folder = self.run.path / kind.command
        if not (folder / "summary.json").is_file():
            self.display.activity(f"fastrl {kind.command}")
            self.display.say(f"{kind.command}: writing to {folder}")
            job(
                kind(**self.config.model_dump(include=SHARED), **own, out=str(folder)),
                resume=True,
                quiet=True,
            )
        summary = json.loads((folder / "summary.json").read_text("utf-8"))
        for reason, found in (summary["data"]["left_out"] | summary["data"]["changed"]).items():
            if found["count"]:
                self.display.say(f"{kind.command}: {found['count']} of the rows counted as {reason}")
        return {key: summary[key] for key in ("before", "after", "steps", "data")}
