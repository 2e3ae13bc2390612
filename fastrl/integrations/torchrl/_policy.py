"""The engine as a TorchRL LLM policy."""

import dataclasses
import os
import random
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, lazy_stack, set_list_to_stack
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchrl.data.llm import History
from torchrl.modules.llm import ChatHistory, LLMWrapperBase, LogProbs, Masks, Text, Tokens

from fastrl.engine import Completion, Engine, SamplingParams
from fastrl.integrations.torchrl._rows import rows_of, stacked
from fastrl.models.loading import Model, Tokenizer, load_model, load_tokenizer

_OUT_KEYS = {"tokens": [], "text": ["text"], "history": ["text", "history"]}
_RENAMED = {"max_new_tokens": "max_tokens", "num_return_sequences": "n", "stop_sequences": "stop"}


class EngineWrapper(LLMWrapperBase):
    """Generates as TorchRL's `TransformersWrapper` does, on the engine.

    `model` is a transformers model, its name or an Engine. Given a model, the engine takes that model's
    weights again at each `collector.update_policy_weights_()`.
    """

    generate = True
    history_key, text_key, tokens_key = "history", "text", "tokens"
    masks_key, log_probs_key = "masks", "log_probs"
    _min_batch_size = _max_batch_size = None

    def __init__(
        self,
        model: Model | Engine | str | os.PathLike[str],
        *,
        tokenizer: Tokenizer | None = None,
        input_mode: str = "history",
        input_key: NestedKey | None = None,
        generate_kwargs: dict[str, Any] | None = None,
        pad_output: bool = False,
        num_samples: int | None = None,
        return_log_probs: bool = True,
        chat_template: str | None = None,
        chat_template_name: str | None = None,
        engine_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if input_mode not in _OUT_KEYS:
            raise ValueError(f"input_mode must be 'history', 'text' or 'tokens', not {input_mode!r}")
        self.params = self._sampling_params(generate_kwargs, num_samples)
        if isinstance(model, str | os.PathLike):
            tokenizer = load_tokenizer(model) if tokenizer is None else tokenizer
            model = load_model(model, torch.float32)
        if isinstance(model, Engine):
            if engine_kwargs:
                raise ValueError("engine_kwargs are for building an engine, but one was given")
            if tokenizer is not None and model.tokenizer is None:
                raise ValueError("the engine has no tokenizer: pass it to Engine")
            self.model, self.engine = None, model
        else:
            self.model, self.engine = model, Engine(model, tokenizer, **engine_kwargs or {})
        self.tokenizer: Tokenizer = self.engine.tokenizer if tokenizer is None else tokenizer
        if self.tokenizer is None and input_mode != "tokens":
            raise ValueError(f"input_mode={input_mode!r} needs a tokenizer")

        self.input_mode, self.pad_output, self.return_log_probs = input_mode, pad_output, return_log_probs
        self.num_samples = self.params.n if self.params.n > 1 else num_samples
        self.inplace = self.num_samples is None
        self.chat_template, self.chat_template_name = chat_template, chat_template_name
        self.input_key = (input_mode, "prompt") if input_key is None else input_key
        self.in_keys = [self.input_key]
        self.out_keys = ["tokens", "masks", *["log_probs"] * return_log_probs, *_OUT_KEYS[input_mode]]
        ids = (getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
        self.padding_value = next((token for token in ids if token is not None), 0)
        self._seeds = None if self.params.seed is None else random.Random(self.params.seed)
        self._announced = self.engine.version

    @classmethod
    def _sampling_params(cls, generate_kwargs: dict[str, Any] | None, samples: int | None) -> SamplingParams:
        given = cls._standardize_generate_kwargs(generate_kwargs)
        settings = {_RENAMED.get(name, name): value for name, value in given.items() if value is not None}
        if not settings.pop("do_sample", True):
            settings["temperature"] = 0.0
        if "eos_token_id" in settings:  # in transformers it takes the place of the model's own
            settings |= {"stop_token_ids": settings.pop("eos_token_id"), "ignore_eos": True}
        if samples is not None and settings.setdefault("n", samples) != samples:
            raise ValueError(f"num_samples is {samples}, but generate_kwargs asks for {settings['n']}")
        if unknown := settings.keys() - {field.name for field in dataclasses.fields(SamplingParams)}:
            raise ValueError(f"the engine does not support these generate_kwargs: {sorted(unknown)}")
        return SamplingParams(**settings)

    def mark_weight_update(self) -> None:
        """TorchRL's collectors call this once they have written new weights into `self.model`."""
        if self.model is not None:
            self.engine.update_weights(self.model.named_parameters())
        elif self.engine.version == self._announced:
            raise RuntimeError(
                "this policy wraps a bare Engine, whose weights a collector cannot reach: "
                "call engine.update_weights first, or wrap the model"
            )
        self._announced = self.engine.version

    @set_list_to_stack(True)
    def forward(
        self, tensordict: TensorDictBase, *, tensordict_out: TensorDictBase | None = None
    ) -> TensorDictBase:
        given, prompts = zip(*map(self._read, rows_of(tensordict)), strict=True)
        # One seed for every call would answer a prompt alike each time it came up.
        seed = self._seeds.getrandbits(62) if self._seeds else None
        groups = self.engine.generate(prompts, dataclasses.replace(self.params, seed=seed))
        completions = [completion for group in groups for completion in group]
        outputs = self._tensors(completions)
        if self.input_mode != "tokens":
            for index, (output, completion) in enumerate(zip(outputs, completions, strict=True)):
                history, text = given[index // self.params.n]
                output |= self._words(history, text, completion)

        shape = [*tensordict.batch_size, *([] if self.inplace else [self.params.n])]
        if tensordict_out is None and not self.inplace:
            return stacked([TensorDict(output) for output in outputs], shape)
        result = tensordict if tensordict_out is None else tensordict_out
        for key in self.out_keys:
            result.set(key, stacked([output[key] for output in outputs], shape))
        return result

    def _read(self, row: TensorDictBase) -> tuple[tuple[Any, Any], Any]:
        """The prompt's (history, text) as far as it has them, and what the engine gets."""
        prompt = row.get(self.input_key, None)
        if prompt is None:
            raise ValueError(f"input_mode={self.input_mode!r} reads {self.input_key!r}, which is missing")
        if self.input_mode == "tokens":
            return (None, None), self._unpadded(prompt, row)
        if self.input_mode == "text":
            return (None, row[self.input_key]), row[self.input_key]
        if not isinstance(prompt, History):
            raise TypeError(f"{self.input_key!r} must be a History, not {type(prompt).__name__}")
        # TorchRL's own rendering, so that a TransformersWrapper in the loss sees the same tokens.
        text = prompt.apply_chat_template(
            tokenizer=self.tokenizer,
            chat_template=self.chat_template,
            chat_template_name=self.chat_template_name,
        )
        return (prompt, text), self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _unpadded(self, ids: Tensor, row: TensorDictBase) -> Tensor:
        if (mask := row.get("attention_mask", None)) is not None:
            return ids[mask.bool()]
        padding = ids == self.padding_value
        mask = row.get(("masks", "all_attention_mask"), None)
        if mask is not None and len(mask) <= len(ids) and padding[: len(mask)][~mask.bool()].all():
            # The last turn's mask, which an environment may have appended to.
            return torch.cat([ids[: len(mask)][mask.bool()], ids[len(mask) :]])
        if self.tokenizer is None:
            return ids
        if self.padding_value == self.tokenizer.eos_token_id:  # then only a leading one is surely padding
            padding = padding.cummin(0).values
        return ids[~padding]

    def _tensors(self, completions: list[Completion]) -> list[dict[str, Any]]:
        def column(rows: list[list[Any]], dtype: torch.dtype, fill: float, side: Any) -> list[Tensor]:
            tensors = [torch.tensor(row, dtype=dtype, device=self.engine.device) for row in rows]
            return list(pad_sequence(tensors, True, fill, side)) if self.pad_output else tensors

        prompts, responses = [c.prompt_token_ids for c in completions], [c.token_ids for c in completions]
        outputs: list[dict[str, Any]] = []
        for prompt, response, seen, drawn, logprobs in zip(
            column(prompts, torch.long, self.padding_value, "left"),
            column(responses, torch.long, self.padding_value, "right"),
            column([[True] * len(ids) for ids in prompts], torch.bool, False, "left"),
            column([[True] * len(ids) for ids in responses], torch.bool, False, "right"),
            column([c.logprobs for c in completions], torch.float32, 0.0, "right"),
            strict=True,
        ):
            full, padded = torch.cat([prompt, response]), self.pad_output
            output = {
                "tokens": Tokens(prompt=prompt, response=response, full=full, padded=padded),
                "masks": Masks(all_attention_mask=torch.cat([seen, drawn]), padded=padded),
            }
            if self.return_log_probs:
                # TorchRL's losses read `full`, and skip what is not finite: here, all that was not sampled.
                unknown = torch.full_like(prompt, torch.nan, dtype=logprobs.dtype)
                full = torch.cat([unknown, logprobs.masked_fill(~drawn, torch.nan)])
                output["log_probs"] = LogProbs(response=logprobs, full=full, padded=padded)
            outputs.append(output)
        return outputs

    def _words(self, history: History | None, prompt: str, completion: Completion) -> dict[str, Any]:
        response = self.tokenizer.decode(completion.token_ids)
        words: dict[str, Any] = {"text": Text(prompt=prompt, response=response, full=prompt + response)}
        if history is not None:
            complete = completion.finish_reason == "stop"
            reply = History(role="assistant", content=completion.text, is_complete=complete)
            words["history"] = ChatHistory(
                prompt=history, response=lazy_stack([reply]), full=lazy_stack([*history.unbind(0), reply])
            )
        return words
