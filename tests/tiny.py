"""Tiny random transformers models, and a tokenizer for them, built with no download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

NATIVE = ("llama", "qwen2", "qwen3", "mistral")
FALLBACK = ("gpt2", "gemma2", "mamba")

SPECIAL = ["<pad>", "<start>", "<end>"]
MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("e", "r"), ("a", "n"), ("an", "d")]
VOCAB = len(SPECIAL) + 256 + len(MERGES)
EOS = SPECIAL.index("<end>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
_SIZES = {
    "mistral": _DECODER | {"sliding_window": None},
    "gemma2": _DECODER | {"sliding_window": 8, "final_logit_softcapping": 3.0, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def model(kind="llama", seed=0, **settings):
    """A float32 model of this `model_type`, in eval mode; `settings` override its config.

    Unlike transformers' own initial values, these make every norm weight, bias and head matter.
    """
    ids = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS}
    config = AutoConfig.for_model(kind, **ids | _SIZES.get(kind, _DECODER) | settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        # The other ways to run experts take neither odd sizes nor float64.
        built = AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager")
        for name, parameter in built.named_parameters():
            if name.endswith("A_log"):  # so that a state outlasts a few tokens
                parameter.normal_(-2.5, 1)
            elif parameter.dim() > 1:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            else:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.2)
    return built.eval()


def tokenizer():
    """One token for each byte, a few merges and three special tokens: VOCAB in all."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    names = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **names)


def save(folder, kind="llama", seed=0, max_shard_size="1GB", **settings):
    """Writes `model(kind, seed, **settings)` and the tokenizer to `folder`, and returns the folder."""
    model(kind, seed, **settings).save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer().save_pretrained(folder)
    return folder


def prompts(*lengths, seed=0, vocab=VOCAB):
    """Lists of random ordinary token ids."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(len(SPECIAL), vocab, (length,), generator=generator).tolist() for length in lengths]


def logprobs(model, prompt, completion, temperature=1.0):
    """[len(completion), vocabulary]: what transformers alone predicts for each token of the completion."""
    ids = torch.tensor([[*prompt, *completion]], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.double() / temperature).log_softmax(1)


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **settings}}


_SLIDING = {"use_sliding_window": True, "sliding_window": 19}
_ODD = {"hidden_size": 39, "intermediate_size": 53, "num_attention_heads": 3, "num_key_value_heads": 1}

# Every feature of the native architectures: name -> arguments of `model`.
VARIANTS = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama-odd-sizes": _ODD | {"head_dim": 6, "vocab_size": 271, "tie_word_embeddings": True},
    "llama-linear-rope": _rope("linear"),
    "llama-dynamic-rope": _rope("dynamic"),
    "llama-llama3-rope": _rope(
        "llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "qwen2": {"kind": "qwen2"},
    "qwen2-yarn": {"kind": "qwen2", **_rope("yarn", original_max_position_embeddings=64)},
    "qwen2-later-layers-slide": {"kind": "qwen2", **_SLIDING, "max_window_layers": 1},
    "qwen3": {"kind": "qwen3", "head_dim": 64, "tie_word_embeddings": True},
    "qwen3-odd-sizes": {"kind": "qwen3", **_ODD, "head_dim": 22, "attention_bias": True},
    "qwen3-first-layer-slides": {
        "kind": "qwen3",
        **_SLIDING,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mistral": {"kind": "mistral", "head_dim": 16},
    "mistral-sliding": {"kind": "mistral", "sliding_window": 5},
}

_YARN = _rope("yarn", original_max_position_embeddings=64)
_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 12}
_ODD_HEADS = _HEADS | {"hidden_size": 42, "intermediate_size": 53, "vocab_size": 271}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
_LOCAL_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 19}
_HYBRID = _ODD_HEADS | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 18,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
}

# The families that are not made of Llama's blocks alone, in odd sizes: name -> arguments of `model`.
FAMILIES = {
    "smollm3": {
        "kind": "smollm3",
        **_ODD_HEADS,
        **_SLIDING,
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
    },
    "phi3": {
        "kind": "phi3",
        **_ODD_HEADS,
        "sliding_window": 23,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    },
    "gemma3_text": {
        "kind": "gemma3_text",
        **_ODD_HEADS,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 7,
        "query_pre_attn_scalar": 20,
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": _rope("linear")["rope_parameters"],
        },
    },
    "qwen3_moe": {
        "kind": "qwen3_moe",
        **_ODD_HEADS | _EXPERTS,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
    },
    "granitemoe": {
        "kind": "granitemoe",
        **_ODD_HEADS | _LOCAL_EXPERTS,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {
        "kind": "gpt_oss",
        **_ODD_HEADS | _LOCAL_EXPERTS | _YARN,
        "sliding_window": 7,
        "swiglu_limit": 1.5,
    },
    "qwen3_5_text": {"kind": "qwen3_5_text", **_HYBRID, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {
        "kind": "qwen3_5_moe_text",
        **_HYBRID | _EXPERTS,
        "shared_expert_intermediate_size": 17,
    },
}
