"""A small new model with a tokenizer of its own, for experiments that should take minutes."""

import re
from collections.abc import Iterable

import torch

from fastrl.models.loading import Model, Tokenizer

PREFIX = "scratch:"
HEAD_SIZE = 32
CONTEXT = 2048
ROLES = ("system", "user", "assistant", "tool")
SPECIAL = ["<|pad|>", "<|end|>", *(f"<|{role}|>" for role in ROLES)]
MAX_VOCAB = 1024
# One token on each side of a message, and of the tools only their names: every token costs time.
CHAT_TEMPLATE = (
    "{% if tools %}<|system|>{{ tools | map(attribute='function.name') | join(' ') }}<|end|>{% endif %}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def scratch_shape(name: str) -> tuple[int, int] | None:
    """The layers and width of "scratch:4x128", or None for any other model."""
    if not name.startswith(PREFIX):
        return None
    match = re.fullmatch(r"([1-9]\d?)x([1-9]\d{1,3})", name.removeprefix(PREFIX))
    if not match or int(match[2]) % HEAD_SIZE:
        raise ValueError(f"expected {PREFIX}LAYERSxWIDTH, with a width that is a multiple of {HEAD_SIZE}")
    return int(match[1]), int(match[2])


def scratch_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """Byte-level, so that any text can be written, with merges learnt from `texts`. Digits stay apart."""
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = tokenizers.Tokenizer(models.BPE())
    # Runs of punctuation and letters stay whole, so that the fixed parts of a tool call are few tokens.
    pieces = pre_tokenizers.Split(tokenizers.Regex(r"\d| ?[^\s\d]+|\s"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([pieces, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=MAX_VOCAB,
        min_frequency=2,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=CHAT_TEMPLATE,
        pad_token=SPECIAL[0],
        eos_token=SPECIAL[1],
        model_max_length=CONTEXT,
    )


def scratch_model(layers: int, width: int, tokenizer: Tokenizer, seed: int) -> Model:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // HEAD_SIZE,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        initializer_range=0.5 * width**-0.5,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return LlamaForCausalLM(config).eval()
