"""One run over several tasks. Each has a loop of its own, on the model that the one before it saved."""

import functools
import gc
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any

from fastrl.algorithms import Algorithm
from fastrl.config.train import TrainConfig
from fastrl.learner import Learner
from fastrl.learner.plan import free_memory
from fastrl.methods.continual import transfer
from fastrl.methods.continual.stages import Stage, make_stages
from fastrl.methods.imitation import check_demonstrations, imitation_loop
from fastrl.methods.warm_up import warmed_up
from fastrl.rollout import evaluation
from fastrl.run.checkpoints import Checkpoint
from fastrl.run.folder import stage_folder
from fastrl.run.inputs import pin
from fastrl.run.run import Run
from fastrl.run.stopping import SIGNALS
from fastrl.train import setup, tasks
from fastrl.train.job import save_model
from fastrl.train.loop import Loop
from fastrl.train.parts import Activity, Batch, Evaluation, State
from fastrl.train.planning import plan_run
from fastrl.train.prompts import check_prompts
from fastrl.types import Problem, Trajectory


def checked_stages(config: TrainConfig, algorithm: Algorithm | None) -> list[Stage]:
    """A fault in the last task fails here, before the first is trained."""
    stages = make_stages(config, algorithm)
    for stage in stages:
        if stage.config.supervised:
            check_demonstrations(stage.config, stage.task)
    return stages


class TaskSequence:
    """Each stage owns a range of the run's step numbers, and skips the rest of it on reaching its target."""

    def __init__(
        self, config: TrainConfig, stages: Sequence[Stage], run: Run, checkpoint: Checkpoint | None
    ) -> None:
        self.stages, self.run, self.steps_done = stages, run, 0
        inputs = (tasks.inputs(s.config, s.task, f"task {n} ") for n, s in enumerate(stages, 1))
        pin(run, {key: data for of_stage in inputs for key, data in of_stage.items()})
        self.start = warmed_up(config, [stage.task for stage in stages], run).model
        self.finished: list[dict[str, Any]] = []  # what came of each stage so far
        self._evaluated: tuple[int, Evaluation] | None = None  # with the step that it followed
        self._unvalidated = False  # the last step is still to be held against the stage's target
        self.index: int = checkpoint.state["stage"] if checkpoint else 0
        self._problems_used = 0  # by the stages before, so that a task that recurs meets new problems
        free = min(run.ranks.gather(free_memory(run.ranks.device)))
        self.loop  # noqa: B018
        for number, stage in enumerate(stages, 1):
            try:
                self._check(stage, free)
            except ValueError as error:
                raise ValueError(f"task {number}: {error}") from error

    @functools.cached_property
    def loop(self) -> Loop:
        """Loads the present stage. If that is cut short, saving the run loads it again."""
        stage = self.stages[self.index]
        model = str(self.run.path / stage_folder(self.index - 1)) if self.index else self.start
        config = stage.config.model_copy(update={"model": model})
        task = stage.task
        loop: Any = (
            imitation_loop(config, task)
            if config.supervised
            else setup.rl_loop(config, task, stage.algorithm)
        )
        loop.source.order.used = self._problems_used
        return loop

    @property
    def learner(self) -> Learner:
        return self.loop.learner

    @property
    def steps(self) -> int:
        return self._end_of(len(self.stages) - 1)

    def describe(self) -> list[str]:
        plan = (
            f"{s.name} ({'supervised' if s.config.supervised else s.config.algorithm})" for s in self.stages
        )
        return [f"{self.start} on {', then '.join(plan)}"]

    def sample(self) -> Batch:
        self._move_on()
        return self.loop.sample()

    def learn(self, batch: Batch) -> Batch:
        config, batch = self.stages[self.index].config, self.loop.learn(batch)
        self.steps_done += 1
        batch.metrics |= {"step": self.steps_done, "stage": self.index + 1}
        self._unvalidated = (
            config.target_score is not None and self.loop.steps_done % config.target_every == 0
        )
        return batch

    def validate(self, batch: Batch) -> None:
        """Ends the stage if it has reached its target. If this is cut short, it is done on resuming."""
        if self._unvalidated:
            with SIGNALS.released():
                batch.metrics["validation"] = score = self._validate()
            if score >= (self.stages[self.index].config.target_score or 0):
                self.steps_done = self._end_of(self.index)
            self._unvalidated = False

    def evaluate(self, activity: Activity) -> Evaluation:
        if self._evaluated is None or self._evaluated[0] != self.steps_done:
            played = [self._play(stage, stage.task.held_out) for stage in self.stages]
            scores = [_score(episodes) for episodes in played]
            result = {f"score/{stage.name}": x for stage, x in zip(self.stages, scores, strict=True)}
            if all("score" in evaluation.summarise(episodes) for episodes in played):
                result["score"] = fmean(scores)
            rewards = [reward for episodes in played for reward in evaluation.problem_rewards(episodes)]
            self._evaluated = self.steps_done, {"result": result, "scores": scores, "rewards": rewards}
        return self._evaluated[1]

    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        outcome = self.loop.compare(before, after)
        if self.steps_done < self.steps:
            return outcome
        self._move_on()
        scores = [before["scores"], *(stage["scores"] for stage in self.finished)]
        stages = [{key: x for key, x in stage.items() if key != "scores"} for stage in self.finished]
        return outcome | {"stages": stages, "scores": scores, **transfer.transfer(scores)}

    def finished_weights(self) -> AbstractContextManager[Any]:
        return self.loop.finished_weights()

    def state(self) -> State:
        return {
            "stage": self.index,
            "stage_steps": self.loop.steps_done,
            "stage_state": self.loop.state(),
            "finished": self.finished,
            "unvalidated": self._unvalidated,
            "lengths": self._lengths,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["lengths"] != self._lengths:
            raise ValueError(f"its stages have {state['lengths']} steps, not {self._lengths}")
        self.finished, self.steps_done = state["finished"], state["steps_done"]
        self.loop.restore(state["stage_state"] | {"steps_done": state["stage_steps"]})
        self._unvalidated = state.get("unvalidated", False)
        self.validate(Batch([]))

    def _check(self, stage: Stage, memory: int) -> None:
        """Finds what would otherwise fail only when the stage is loaded."""
        config, task, ranks = (
            stage.config.model_copy(update={"model": self.start}),
            stage.task,
            self.run.ranks,
        )
        problems = [*task.problems, *task.held_out, *stage.validation]
        check_prompts(config, self.learner.engine, problems, ahead=True)
        layers = [f".{name}" for name, _ in self.learner.model.named_modules()]
        for target in config.lora_targets:
            if not any(layer.endswith(f".{target}") for layer in layers):
                raise ValueError(f"lora_targets: the model has no layer {target!r}")
        if config.teacher:
            setup.teacher_tokenizer(config)
        prompt_tokens = setup.longest_prompt(config, self.learner.tokenizer, problems)
        plan_run(config, ranks.device, memory, prompt_tokens, ranks.size, stage.algorithm)

    @property
    def _lengths(self) -> list[int]:
        return [stage.config.steps for stage in self.stages]

    def _end_of(self, index: int) -> int:
        return sum(self._lengths[: index + 1])

    def _move_on(self) -> None:
        """Moves past every stage that is over. Stopped at any point, it can be called again."""
        while self.steps_done >= self._end_of(self.index):
            if len(self.finished) == self.index:
                self._finish()
            if self.index + 1 == len(self.stages):
                return
            with SIGNALS.held(lambda: None):
                self.index, self._problems_used = self.index + 1, self.loop.state()["problems_used"]
                del self.loop  # before the next is loaded, as two models may not fit
            gc.collect()  # a learner and its engine refer to each other

    def _finish(self) -> None:
        stage, folder, display = self.stages[self.index], stage_folder(self.index), self.run.display
        save_model(self.run, self.loop, folder)
        record = {"name": stage.name, "model": folder, "steps": self.loop.steps_done}
        validation = self._validate() if stage.validation else None
        scores = self.evaluate(display.activity)["scores"]
        self.finished.append(record | {"validation": validation, "scores": scores})
        shown = ", ".join(f"{task.name} {x:.3f}" for task, x in zip(self.stages, scores, strict=True))
        display.say(f"held out, after {self.loop.steps_done} steps of {stage.name}: {shown}")

    def _play(self, stage: Stage, problems: Sequence[Problem]) -> list[Trajectory]:
        collector = setup.make_collector(stage.config, self.learner.engine, stage.task)
        held_out = setup.held_out_rewards(stage.config, setup.shared(collector, self.run.ranks), problems)
        return held_out.play(self.run.display.activity)

    def _validate(self) -> float:
        stage = self.stages[self.index]
        return _score(self._play(stage, stage.validation))


def _score(episodes: Sequence[Trajectory]) -> float:
    evaluation.summarise(episodes)  # which says why, if none could be scored
    return fmean(grade for _, grade in evaluation.grades(episodes))
