"""A language model or an encoder as transformers' own classifier with one output."""

import contextlib
import copy
from collections.abc import Collection, Iterator

import torch

from fastrl.models.families import FAMILIES
from fastrl.models.loading import Model, Tokenizer, explained, find_adapter, load_model


def load_classifier(name: str, seed: int) -> Model:
    """A new last layer starts at 0. That of a reward model is kept, so that it can learn further."""
    from transformers import AutoModelForSequenceClassification

    if adapter := find_adapter(name):
        raise ValueError(
            f"{name} is an adapter of {adapter.base}, and a reward model starts from a whole model: "
            "Learner.from_pretrained(adapter).save(folder, merge=True) writes one"
        )
    try:
        with explained("model", name), _seeded(seed), _no_load_report():
            model, report = AutoModelForSequenceClassification.from_pretrained(
                name,
                num_labels=1,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except OSError:
        load_model(name, "auto")  # which explains the usual mistakes better
        raise
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if lost := sorted(
        key for key in new if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key
    ):
        raise ValueError(f"model {name!r} lacks {len(lost)} of its weights, such as {lost[0]}")
    path, layer = last_layer(model)
    if model.config.is_encoder_decoder or (layer.bias is None and not is_decoder(model)):
        raise ValueError(f"{type(model).__name__} cannot be trained here: start from a decoder, or from BERT")
    if f"{path}.weight" in new:
        for parameter in layer.parameters():
            torch.nn.init.zeros_(parameter)
    model.config.problem_type = None
    return model.eval()


def last_layer(model: Model) -> tuple[str, torch.nn.Linear]:
    layers = [(path, m) for path, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    return next((path, layer) for path, layer in reversed(layers) if layer.out_features == 1)


def is_classifier(model: Model) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def is_decoder(model: Model) -> bool:
    """Whether the score is a product with the last token's hidden state."""
    path, layer = last_layer(model)
    return path == "score" and layer.bias is None


def packable(model: Model) -> Model:
    """The same weights, in the class that the packed pass knows."""
    from transformers import AutoModelForCausalLM

    if type(model).__name__.replace("SequenceClassification", "CausalLM") not in FAMILIES:
        return model
    with torch.device("meta"):
        twin = AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
    twin.model, twin.lm_head = model.model, model.score
    return twin


def set_padding(model: Model, tokenizer: Tokenizer, last_ids: Collection[int], seed: int) -> None:
    """transformers scores the last token that is not the pad id, so that id must end no input."""
    usual = (tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.eos_token_id, tokenizer.bos_token_id)
    taken = last_ids if is_decoder(model) else ()
    pad = next((token for token in usual if token is not None and token not in taken), None)
    if pad is None:
        tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
        if len(tokenizer) > len(model.get_input_embeddings().weight):
            with _seeded(seed):
                model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    else:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    # As arguments too, or they are not saved. Padding on the left would move absolute positions.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = "left"


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def _no_load_report() -> Iterator[None]:
    """That the head is new is no news."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
