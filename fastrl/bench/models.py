"""The model that the contenders load, in each one's format."""

import contextlib
import io
from pathlib import Path
from typing import Any

import torch

from fastrl.bench.case import Absent, Settings
from fastrl.bench.machine import peer
from fastrl.models.loading import load_model, load_tokenizer, loaded_from, save_model

_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SMOLLM2 = dict(zip(_SHAPE, (49152, 576, 1536, 30, 9), strict=True), num_key_value_heads=3)
TINY = dict(zip(_SHAPE, (512, 256, 256, 2, 4), strict=True), num_key_value_heads=2)

_GGUF_NAMES = {
    "model.layers": "blk",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def folder(settings: Settings) -> Path:
    """In the format of transformers."""
    if settings.smoke or settings.model is None:
        path = settings.scratch / "random"
        if not path.exists():
            _save_random(TINY if settings.smoke else SMOLLM2, path)
        return path
    if Path(settings.model).is_dir():
        return Path(settings.model).resolve()
    load_model(settings.model, "auto"), load_tokenizer(settings.model)  # fetches what the cache lacks
    return loaded_from(settings.model)


def _save_random(shape: dict[str, int], path: Path) -> None:
    transformers = peer("transformers")
    config = transformers.LlamaConfig(
        **shape,
        tie_word_embeddings=True,
        max_position_embeddings=8192,
        initializer_range=shape["hidden_size"] ** -0.5,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    save_model(transformers.LlamaForCausalLM(config), word_tokenizer(config.vocab_size), path)


def word_tokenizer(size: int) -> Any:
    """Has a word of its own for each id."""
    transformers, tokenizers = peer("transformers"), peer("tokenizers")
    letters = str.maketrans("0123456789", "abcdefghij")
    words = ["<pad>", "<s>", "</s>", *(str(i).translate(letters) for i in range(3, size))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), words, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **special)


def for_ctranslate2(source: str, scratch: Path) -> str:
    target = scratch / "ctranslate2"
    if not target.exists():
        converter = peer("ctranslate2.converters").TransformersConverter(source)
        with contextlib.redirect_stderr(io.StringIO()):  # progress bars
            converter.convert(str(target), quantization="float32")
    return str(target)


def for_llama_cpp(source: str, scratch: Path) -> str:
    """A float32 GGUF file. Prompts are token ids, so its vocabulary is a stand-in."""
    target = scratch / "model.gguf"
    if target.exists():
        return str(target)
    gguf, model = peer("gguf"), load_model(source, torch.float32)
    config = model.config
    if (config.model_type, config.rope_parameters["rope_type"]) != ("llama", "default"):
        raise Absent("the suite writes GGUF files only for Llama models with plain RoPE")
    writer = gguf.GGUFWriter(target, "llama")
    _describe(writer, config)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # its RoPE pairs neighbours, not a head's two halves
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for ours, theirs in _GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(target)


def _describe(writer: Any, config: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    spelled = ["<end>", *(f"<0x{byte:02X}>" for byte in range(128))]  # the server tokenises a sample chat
    writer.add_token_list([*spelled, *(f"t{i}" for i in range(len(spelled), config.vocab_size))])
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(False)
    writer.add_eos_token_id(0)
