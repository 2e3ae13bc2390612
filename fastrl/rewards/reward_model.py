"""Any Hugging Face sequence classifier as a reward function."""

import math
import os
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastrl.chat import ChatFormat, Tools
from fastrl.chat.messages import continued, with_reasoning_inline
from fastrl.models.loading import (
    Model,
    Tokenizer,
    context_length,
    explained,
    load_tokenizer,
    narrow_parameters,
    resolve_device,
    scoring_dtype,
)
from fastrl.rewards.answers import Answer, as_messages, transcript
from fastrl.types import Prompt

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}  # padding included
_POSITIVE = {"positive", "pos", "good", "helpful", "chosen", "preferred", "correct", "acceptable", "safe"}
_ONE_PASS = threading.Lock()  # a pass changes the pad id in its model's config


def scored_ids(tokenizer: Tokenizer, prompt: Prompt, answer: Answer, tools: Tools = ()) -> list[int]:
    """What a reward model reads, in training and in scoring alike. A decoder's score is at the last id."""
    chat = ChatFormat.of(tokenizer)
    messages = (as_messages(prompt, "user") if prompt else []) + as_messages(answer, "assistant")
    if isinstance(answer, str) and (begun := chat.begun(prompt)):
        messages[-2:] = [continued(begun, answer)]
    if chat.templated:
        try:
            ids = chat.encode(chat.conversation(messages, tools), rendered=True)
        except ValueError as error:
            raise ValueError(str(error).replace("the chat", "the reward model's chat", 1)) from error
    elif isinstance(prompt, str) and isinstance(answer, str):
        ids = chat.encode(prompt + answer)
    else:
        ids = chat.encode(transcript([with_reasoning_inline(message) for message in messages]))
    return ids or [tokenizer.eos_token_id or 0]


def cut_left(ids: list[int], limit: int, tokenizer: Tokenizer) -> list[int]:
    """At most `limit` ids: the last ones, after the [CLS] or BOS that the model expects first."""
    if len(ids) <= limit:
        return ids
    kept = int(ids[0] in (tokenizer.cls_token_id, tokenizer.bos_token_id))
    return ids[:kept] + ids[len(ids) - limit + kept :]


class RewardModel:
    """A reward function: the model's one output, or the log-odds of one `label` (a name or an index).

    `probability` passes that through a sigmoid. `truncated` counts the inputs that were too long.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        label: str | int | None = None,
        probability: bool = False,
        device: str | torch.device = "auto",
    ) -> None:
        self.name, self.probability = os.fspath(name_or_folder), probability
        self.__name__ = "reward_model"  # in metrics
        self.model = _load_classifier(self.name, resolve_device(device))
        self.tokenizer = load_tokenizer(self.name)
        if self.tokenizer is None:
            raise ValueError(f"reward model {self.name!r} has no tokenizer")
        self.label = _label_index(self.name, self.model.config.id2label, label)
        self.max_tokens = context_length(self.model, self.tokenizer)
        self.truncated = 0
        self._batch_tokens = BATCH_TOKENS.get(self.model.device.type, 2048) if self._ignores_padding() else 0

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Answer]) -> list[float]:
        scores = self.log_odds(prompts, completions)
        return torch.tensor(scores, dtype=torch.float64).sigmoid().tolist() if self.probability else scores

    def log_odds(self, prompts: Sequence[Prompt], completions: Sequence[Answer]) -> list[float]:
        if len(prompts) != len(completions):
            raise ValueError(f"{len(prompts)} prompts for {len(completions)} completions")
        rows = [self._row(prompt, answer) for prompt, answer in zip(prompts, completions, strict=True)]
        scores: dict[tuple[int, ...], float] = {}
        for batch in _batches(rows, self._batch_tokens):
            with _ONE_PASS:
                logits = self._logits(batch)
            scores.update(zip(batch, self._score(logits).tolist(), strict=True))
        return [scores[row] for row in rows]

    def _row(self, prompt: Prompt, answer: Answer) -> tuple[int, ...]:
        ids = scored_ids(self.tokenizer, prompt, answer)
        if len(ids) > self.max_tokens:
            self.truncated += 1
            if self.truncated == 1:
                warnings.warn(
                    f"reward model {self.name!r} reads {self.max_tokens} tokens and was given {len(ids)}; "
                    "inputs that are too long lose their beginning",
                    stacklevel=2,
                )
        return tuple(cut_left(ids, self.max_tokens, self.tokenizer))

    @torch.inference_mode()
    def _logits(self, rows: Sequence[Sequence[int]]) -> Tensor:
        # A decoder is read at its last token that is not the pad id, so no row may end in that id.
        config, last = self.model.config.get_text_config(), {row[-1] for row in rows}
        own = getattr(config, "pad_token_id", None)
        pad = next(i for i in (own, *range(len(last) + 1)) if i is not None and i >= 0 and i not in last)
        width, device = max(map(len, rows)), self.model.device
        ids = torch.tensor([[*row, *[pad] * (width - len(row))] for row in rows], device=device)
        mask = torch.arange(width) < torch.tensor([[len(row)] for row in rows])
        config.pad_token_id = pad
        try:
            return self.model(input_ids=ids, attention_mask=mask.long().to(device)).logits.cpu().double()
        finally:
            config.pad_token_id = own

    def _score(self, logits: Tensor) -> Tensor:
        independent = self.model.config.problem_type in ("multi_label_classification", "regression")
        if independent or logits.shape[1] == 1:
            return logits[:, self.label]
        others = logits.index_fill(1, torch.tensor(self.label), -math.inf)
        return logits[:, self.label] - others.logsumexp(1)

    def _ignores_padding(self) -> bool:
        """Some architectures (XLNet, FNet) do not; they get one input at a time."""
        if self.model.config.is_encoder_decoder:  # these want equally many end tokens in every row
            return False
        short = cut_left(scored_ids(self.tokenizer, "a", " b"), self.max_tokens // 2, self.tokenizer)
        long = short * 2
        tolerance = 1e-4 if self.model.dtype == torch.float32 else 3e-2
        return torch.allclose(self._logits([short]), self._logits([short, long])[:1], tolerance, tolerance)


def _batches(rows: Sequence[tuple[int, ...]], max_tokens: int) -> Iterator[list[tuple[int, ...]]]:
    """The distinct rows, longest first, with at most a fifth of any row padding."""
    batch: list[tuple[int, ...]] = []
    for row in sorted(dict.fromkeys(rows), key=len, reverse=True):
        if batch and ((len(batch) + 1) * len(batch[0]) > max_tokens or len(row) < 0.8 * len(batch[0])):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _load_classifier(name: str, device: torch.device) -> Model:
    from transformers import AutoModelForSequenceClassification

    with explained("reward model", os.path.expanduser(name)):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            os.path.expanduser(name),
            dtype="auto" if device.type == "cuda" else torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if random := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ValueError(
            f"reward model {name!r} is not a trained classifier: {random[0]} is missing or has the wrong "
            'shape, so its scores would be random. Train one with `fastrl reward`, or use "llm:" for a '
            "language model as the judge"
        )
    model.config.get_text_config().use_cache = False
    if model.dtype == torch.float32 != (dtype := scoring_dtype(device)):
        # The head stays wide, since scores with bfloat16's three digits would often tie.
        narrow_parameters(model.base_model, dtype)
        for layer in {*model.modules()} - {*model.base_model.modules()}:
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return model.to(device).eval()


def _label_index(name: str, labels: dict[int, str], label: str | int | None) -> int:
    if label is None:
        found = [i for i, text in labels.items() if text.lower() in _POSITIVE or len(labels) == 1]
    else:
        found = [i for i, text in labels.items() if text == label]
        found = found or [i for i, text in labels.items() if str(label).lower() in (text.lower(), str(i))]
    if len(found) != 1:
        problem = "needs to be told which label to reward" if label is None else f"has no label {label!r}"
        choices = ", ".join(f"{index} ({text})" for index, text in sorted(labels.items()))
        raise ValueError(f"reward model {name!r} {problem}; write NAME#LABEL with one of {choices}")
    return found[0]
