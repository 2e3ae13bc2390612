"""Samples a group of episodes for each problem, and scores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastrl.engine import Engine, SamplingParams
from fastrl.rewards.scoring import RewardError, Scorer
from fastrl.types import Problem, Prompt, Trajectory, Turn


class Rollout(NamedTuple):
    trajectories: list[Trajectory]
    metrics: dict[str, float]  # from the reward functions


@dataclass(frozen=True)
class Collector:
    engine: Engine
    scorer: Scorer
    chat: bool = True  # whether a string prompt becomes a user message, where the model has a chat template
    system_prompt: str | None = None

    def encode(self, problem: Problem) -> list[int]:
        try:
            return self.engine.encode(self._prompt(problem.prompt))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{problem.source or 'a problem'}: {error}") from None

    def _prompt(self, prompt: Prompt) -> Prompt:
        if isinstance(prompt, str):
            if not (self.chat and getattr(self.engine.tokenizer, "chat_template", None)):
                return f"{self.system_prompt}\n\n{prompt}" if self.system_prompt else prompt
            prompt = [{"role": "user", "content": prompt}]
        if self.system_prompt and prompt and prompt[0].get("role") != "system":
            return [{"role": "system", "content": self.system_prompt}, *prompt]
        return prompt

    def collect(
        self, problems: Sequence[Problem], params: SamplingParams, step: int = 0, max_steps: int = 0
    ) -> Rollout:
        """`params.n` trajectories for each problem, in order. Reward functions can see the step counts."""
        groups = self.engine.generate([self.encode(problem) for problem in problems], params)
        completions = [completion for group in groups for completion in group]
        asked = [problem for problem in problems for _ in range(params.n)]
        texts, ids = [c.text for c in completions], [c.token_ids for c in completions]
        scores = self.scorer.score(asked, texts, ids, step=step, max_steps=max_steps)
        for name, column in scores.extras.items():
            if len(column) != len(asked):
                raise RewardError(
                    f"log_extra({name!r}) got {len(column)} values for {len(asked)} completions"
                )

        trajectories = []
        for i, (problem, completion) in enumerate(zip(asked, completions, strict=True)):
            tokens = completion.prompt_token_ids + completion.token_ids
            turn = Turn(len(completion.prompt_token_ids), len(tokens), scores.total[i], self.engine.version)
            info: dict[str, Any] = {
                "rewards": {name: column[i] for name, column in scores.by_function.items()},
                "source": problem.source,
                "prompt": problem.prompt,
                "answer": problem.columns.get("answer"),
                "completion": completion.text,
            }
            if scores.extras:
                info["extras"] = {name: column[i] for name, column in scores.extras.items()}
            terminated = completion.finish_reason == "stop"
            trajectories.append(
                Trajectory(tokens, [turn], completion.logprobs, i // params.n, terminated, info)
            )

        metrics = {f"rewards/{name}": value for name, value in scores.metrics.items()}
        for name, column in scores.by_function.items():
            if given := [value for value in column if value is not None]:
                metrics[f"rewards/{name}"] = sum(given) / len(given)
        return Rollout(trajectories, metrics)
