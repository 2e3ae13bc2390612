"""One run over several stages. Each begins afresh from the model that the one before it saved."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from fastrl.rollout import evaluation
from fastrl.train import checkpoints, setup
from fastrl.train.base_loop import Activity, Assessment, BaseLoop
from fastrl.train.config import TrainConfig
from fastrl.train.continual import transfer
from fastrl.train.continual.imitation import Imitation, demonstrations
from fastrl.train.continual.stages import Stage, make_stages, model_folder
from fastrl.train.job import run_job
from fastrl.train.loop import Loop, Samples
from fastrl.train.progress import Display
from fastrl.train.run_folder import RunFolder
from fastrl.train.updater import Metrics
from fastrl.train.warm_up import warmed_up
from fastrl.types import Trajectory


def train_in_sequence(config: TrainConfig, *, resume: bool, quiet: bool) -> dict[str, Any]:
    stages = make_stages(config)
    for stage in stages:
        if stage.config.supervised:
            next(demonstrations(stage.config, stage.task, stage.task.held_out))

    def build(run: RunFolder, display: Display) -> BaseLoop:
        start = warmed_up(config, [stage.task for stage in stages], run, display).model
        return StageLoop(stages, start, run, display)

    summary = run_job(config, build, resume=resume, quiet=quiet)
    Display(quiet).say(transfer.as_text(summary))
    return summary


class StageLoop(BaseLoop):
    """Each stage owns a range of the run's step numbers, and skips the rest of it on reaching its target."""

    def __init__(self, stages: Sequence[Stage], start: str, run: RunFolder, display: Display) -> None:
        self.stages, self.start, self.run, self.display = stages, start, run, display
        self.finished: list[dict[str, Any]] = []  # what came of each stage so far
        self._assessed: tuple[int, Assessment] | None = None  # with the step that it followed
        self.index = _stage_to_resume(run.path)
        self.loop = self._load(self.index)
        super().__init__(self.loop.learner, self.loop.tokenizer)
        for stage in stages:
            problems = [*stage.task.problems, *stage.task.held_out, *stage.validation]
            setup.check_prompts(stage.collector(self.loop.collector.engine), problems)

    @property
    def steps(self) -> int:
        return self._end_of(len(self.stages) - 1)

    def describe(self) -> list[str]:
        plan = (
            f"{stage.name} ({'supervised' if stage.config.supervised else stage.config.algorithm})"
            for stage in self.stages
        )
        return [f"{self.start} on {', then '.join(plan)}"]

    def sample(self) -> Samples:
        self._move_on()
        return self.loop.sample()

    def learn(self, samples: Samples) -> tuple[Metrics, list[Trajectory]]:
        config = self.stages[self.index].config
        metrics, trajectories = self.loop.learn(samples)
        self.steps_done += 1
        metrics |= {"step": self.steps_done, "stage": self.index + 1}
        if config.target_score is not None and self.loop.steps_done % config.target_every == 0:
            metrics["validation"] = score = self._validate()
            if score >= config.target_score:
                self.steps_done = self._end_of(self.index)
        return metrics, trajectories

    def assess(self, activity: Activity) -> Assessment:
        if self._assessed is None or self._assessed[0] != self.steps_done:
            engine = self.loop.collector.engine
            played = [stage.episodes(engine, stage.task.held_out, activity) for stage in self.stages]
            scores = [_score(episodes) for episodes in played]
            result = {f"score/{stage.name}": x for stage, x in zip(self.stages, scores, strict=True)}
            if all("score" in evaluation.summarise(episodes) for episodes in played):
                result["score"] = fmean(scores)
            rewards = [reward for episodes in played for reward in evaluation.problem_rewards(episodes)]
            self._assessed = self.steps_done, {"result": result, "scores": scores, "rewards": rewards}
        return self._assessed[1]

    def compare(self, before: Assessment, after: Assessment) -> dict[str, Any]:
        outcome = self.loop.compare(before, after)
        if self.steps_done < self.steps:
            return outcome
        self._move_on()
        scores = [before["scores"], *(stage["scores"] for stage in self.finished)]
        stages = [{key: x for key, x in stage.items() if key != "scores"} for stage in self.finished]
        return outcome | {"stages": stages, "scores": scores, **transfer.transfer(scores)}

    def state(self) -> dict[str, Any]:
        return {
            "stage": self.index,
            "stage_steps": self.loop.steps_done,
            "stage_state": self.loop.state(),
            "finished": self.finished,
            "lengths": [stage.config.steps for stage in self.stages],
        }

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        if state["lengths"] != (lengths := self.state()["lengths"]):
            raise ValueError(f"its stages have {state['lengths']} steps, not {lengths}")
        self.finished, self.loop.steps_done = state["finished"], state["stage_steps"]
        self.loop.restore(state["stage_state"], tensors)

    def _end_of(self, index: int) -> int:
        return sum(stage.config.steps for stage in self.stages[: index + 1])

    def _move_on(self) -> None:
        """Past every stage that is over. Stopped at any point, it can be called again."""
        while self.steps_done >= self._end_of(self.index):
            if len(self.finished) == self.index:
                self._finish()
            if self.index + 1 == len(self.stages):
                return
            self.learner.optimizer.state.clear()  # to make room for the next stage's
            self.loop.collector.engine.release()
            loop = self._load(self.index + 1)
            loop.problems_used = self.loop.problems_used  # a task that comes again meets new problems
            self.index, self.loop, self.learner = self.index + 1, loop, loop.learner

    def _finish(self) -> None:
        stage, folder = self.stages[self.index], model_folder(self.index)
        self.run.replace(folder, self.save_model)
        record = {"name": stage.name, "model": folder, "steps": self.loop.steps_done}
        validation = self._validate() if stage.validation else None
        scores = self.assess(self.display.activity)["scores"]
        self.finished.append(record | {"validation": validation, "scores": scores})
        shown = ", ".join(f"{task.name} {x:.3f}" for task, x in zip(self.stages, scores, strict=True))
        self.display.say(f"held out, after {self.loop.steps_done} steps of {stage.name}: {shown}")

    def _validate(self) -> float:
        stage = self.stages[self.index]
        return _score(stage.episodes(self.loop.collector.engine, stage.validation, self.display.activity))

    def _load(self, index: int) -> Loop:
        stage = self.stages[index]
        model = str(self.run.path / model_folder(index - 1)) if index else self.start
        config = stage.config.model_copy(update={"model": model})
        return Imitation(config, stage.task) if config.supervised else setup.make_loop(config, stage.task)


def _score(episodes: Sequence[Trajectory]) -> float:
    evaluation.summarise(episodes)  # which says why, if none could be scored
    return fmean(grade for _, grade in evaluation.grades(episodes))


def _stage_to_resume(run: Path) -> int:
    """The checkpoint is poured into that stage's learner, which must therefore exist first."""
    return int(checkpoints.newest_sound(run)[1]["stage"]) if checkpoints.saved(run) else 0
