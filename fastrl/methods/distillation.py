"""The evaluator of on-policy distillation: how far the policy is from its teacher on held-out prompts."""

import math
from dataclasses import dataclass, replace
from typing import Any

from fastrl.learner import Learner
from fastrl.train.loop import Loop
from fastrl.train.parts import Activity, Evaluation, Evaluator, outcome
from fastrl.train.policy_update import PolicyUpdate
from fastrl.train.rollouts import HeldOutRewards


def with_teacher_kl(loop: Loop) -> Loop:
    assert isinstance(loop.loss, PolicyUpdate)
    assert isinstance(loop.evaluator, HeldOutRewards)
    teacher = loop.loss.teacher
    return replace(loop, evaluator=TeacherKl(loop.evaluator, loop.learner, teacher)) if teacher else loop


@dataclass
class TeacherKl(Evaluator):
    """Adds the reverse KL to the figures of the rewards. With no reward, the run is judged by exp(-KL)."""

    rewards: HeldOutRewards
    policy: Learner
    teacher: Learner

    def evaluate(self, step: int, activity: Activity) -> Evaluation:
        # Only samples at the trained temperature estimate the KL; greedy ones do not.
        sampling = replace(self.rewards.sampling, temperature=self.policy.temperature)
        episodes = replace(self.rewards, sampling=sampling).play(activity)
        if self.rewards.needs_rewards and sampling != self.rewards.sampling:
            evaluation = self.rewards.evaluate(step, activity)
        else:
            evaluation = self.rewards.score(episodes, activity)
        if tokens := sum(len(episode.logprobs) for episode in episodes):
            log_ratio = self.policy.logprobs(episodes) - self.teacher.logprobs(episodes)
            evaluation["result"]["teacher_kl"] = log_ratio.sum().item() / tokens
        return evaluation

    def compare(self, before: Evaluation, after: Evaluation) -> dict[str, Any]:
        kls = [evaluation["result"].get("teacher_kl") for evaluation in (before, after)]
        if self.rewards.needs_rewards or None in kls:
            return self.rewards.compare(before, after)
        return outcome("teacher_agreement", *(math.exp(-max(kl, 0.0)) for kl in kls))
