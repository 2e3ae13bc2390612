"""The loops of `sft`, `reward` and `dpo`, which learn from a file and sample nothing."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from fastrl.config.offline import DpoConfig, OfflineSettings, RewardConfig, SftConfig
from fastrl.data.demonstrations import read_demonstrations
from fastrl.data.examples import Example, Examples
from fastrl.data.preferences import read_preferences
from fastrl.data.tokens import PolicyTokens, RewardTokens, length_limit
from fastrl.learner import Learner, Workload, losses, reward_head
from fastrl.models.classifier import load_classifier, set_padding
from fastrl.models.loading import Tokenizer, context_length
from fastrl.train import planning, setup
from fastrl.train.examples import Epochs, HeldOutLoss
from fastrl.train.loop import Loop
from fastrl.train.parts import Batch, Minimize
from fastrl.train.ranked_pairs import RankedPairs

CENTRED_ON = 64  # rankings from the training data


def sft_loop(config: SftConfig) -> Loop:
    columns = config.model_dump(include={"prompt_column", "answer_column"})
    learner, tokens, held_out = _policy(config, functools.partial(read_demonstrations, **columns))

    def encode(examples: Sequence[Example]) -> Batch:
        return Batch([tokens.encode(example, group)[0] for group, example in enumerate(examples)])

    return _loop(Epochs(config, tokens.examples, encode, held_out), Minimize(learner, losses.supervised_loss))


def dpo_loop(config: DpoConfig) -> Loop:
    read = functools.partial(read_preferences, **config.columns)
    learner, tokens, held_out = _policy(config, read, reference=True)

    def encode(examples: Sequence[Example]) -> Batch:
        encoded = [(example, tokens.encode(example, group)) for group, example in enumerate(examples)]
        episodes = [answers[i] for example, answers in encoded for pair in example.pairs() for i in pair]
        return Batch(episodes, [2] * (len(episodes) // 2))

    options: dict[str, Any] = config.model_dump(include={"beta", "label_smoothing"}) | {"kind": config.loss}
    return _loop(Epochs(config, tokens.examples, encode, held_out), RankedPairs(learner, options))


def reward_loop(config: RewardConfig) -> Loop:
    files = [read_preferences(data, **config.columns) for data in (config.data, config.eval_data) if data]
    tokenizer = setup.load_tokenizer(config)
    options: dict[str, Any] = setup.learner_options(config) | {
        "head_learning_rate": config.head_learning_rate,
        "workload": _workload(config, tokenizer, files),
    }
    planning.check_reward_model(config.model, **options)
    model = load_classifier(config.model, config.seed)
    limit = length_limit(config.max_length, context_length(model, tokenizer), config.model)
    tokens, *others = (RewardTokens(tokenizer, examples, limit, config.chat_template) for examples in files)
    set_padding(model, tokenizer, tokens.last_ids.union(*(other.last_ids for other in others)), config.seed)
    learner = Learner(model, tokenizer, **options)

    def encode(examples: Sequence[Example]) -> Batch:
        episodes = [reward_head.to_score(ids) for example in examples for ids in tokens.encode(example)]
        sizes = [len(example.answers) for example in examples]
        return Batch(episodes, sizes, {"pairs": [example.pairs() for example in examples]})

    source = Epochs(config, tokens.examples, encode, others[0].examples if others else None)

    @functools.lru_cache(1)
    def offset(step: int) -> Any:
        some = encode(
            random.Random(config.seed).sample(source.training, min(CENTRED_ON, len(source.training)))
        )
        return reward_head.mean_offset(learner, some.episodes, some.together)

    def centred(step: int) -> AbstractContextManager[Any]:
        return reward_head.shifted(learner, offset(step)) if step else contextlib.nullcontext()

    loop = _loop(
        source, Minimize(learner, functools.partial(losses.reward_loss, center_coef=config.center_coef))
    )
    loop.finishing = centred
    return loop


LOOPS: dict[str, Callable[[Any], Loop]] = {"sft": sft_loop, "reward": reward_loop, "dpo": dpo_loop}


def _policy(
    config: SftConfig | DpoConfig, read: Callable[[str], Examples], **options: Any
) -> tuple[Learner, PolicyTokens, Examples | None]:
    """Returns the learner, the examples as its tokens, and those of eval_data that fit it."""
    files = [read(data) for data in (config.data, config.eval_data) if data]
    tokenizer = setup.load_tokenizer(config)
    learner = setup.load_learner(config, tokenizer, workload=_workload(config, tokenizer, files), **options)
    limit = length_limit(config.max_length, context_length(learner.model, tokenizer), config.model)
    tokens, *others = (
        PolicyTokens(tokenizer, examples, limit, config.chat_template, config.system_prompt)
        for examples in files
    )
    return learner, tokens, others[0].examples if others else None


def _workload(config: OfflineSettings, tokenizer: Tokenizer, files: Sequence[Examples]) -> Workload:
    texts = (
        (example.prompt, answer) for file in files for example in file.kept for answer in example.answers
    )
    tokens = setup.longest(tokenizer, itertools.chain([""], texts))
    return Workload(prompts=0, prompt_tokens=0, max_tokens=min(tokens, config.max_length or tokens))


def _loop(source: Epochs, loss: Minimize | RankedPairs) -> Loop:
    config: OfflineSettings = source.config
    schedule = setup.schedule_of(config, source.steps)
    return Loop(loss.learner, source, loss, HeldOutLoss(source, loss.measure), source.steps, schedule)
