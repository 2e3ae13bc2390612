"""The chat templates that trl ships, each on a byte tokenizer that has its family's tokens."""

import importlib.util
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

_TRL = importlib.util.find_spec("trl")
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else None
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja")) if FOLDER else []
needs_trl = pytest.mark.skipif(not NAMES, reason="trl is not installed: run tests/peers.sh")

BOS, EOS = "<bos>", "<eos>"
_BAR = "\uff5c"
_SPECIAL = re.compile(
    rf"<\|[\w\"]+\|>|<{_BAR}\w[\w\u2581]*{_BAR}>|<\|\w+>|<\w+\|>|</s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{{4,}}\]"
)
_PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</assistant>"]

# The start of a template's name -> the family, and its tokens that end a reply and a call.
FAMILIES = {
    "cohere": ("Command R, Command A", "<|END_OF_TURN_TOKEN|>"),
    "deepseek_r1": ("DeepSeek R1 distills", f"<{_BAR}end\u2581of\u2581sentence{_BAR}>"),
    "deepseekv3": ("DeepSeek V3, R1", f"<{_BAR}end\u2581of\u2581sentence{_BAR}>"),
    "deepseekv4": ("DeepSeek V4", f"<{_BAR}end\u2581of\u2581sentence{_BAR}>"),
    "diffusion_gemma": ("Gemma 4", "<turn|>", "<|tool_response>"),
    "gemma4": ("Gemma 4", "<turn|>", "<|tool_response>"),
    "gemma": ("Gemma 1 to 3", "<end_of_turn>"),
    "glm": ("GLM", "<|user|>", "<|observation|>"),
    "gptoss": ("gpt-oss", "<|return|>", "<|call|>"),
    "idefics": ("Idefics, SmolVLM", "<end_of_utterance>"),
    "smolvlm": ("Idefics, SmolVLM", "<end_of_utterance>"),
    "inkling": ("Inkling", "<|content_model_end_sampling|>"),
    "laguna": ("Laguna", "</assistant>"),
    "lfm2": ("LFM2", "<|im_end|>"),
    "llama3": ("Llama 3", "<|eot_id|>"),
    "llava": ("LLaVA-NeXT", "</s>"),
    "mistral": ("Mistral", EOS),
    "muse": ("Muse", "<|eot|>"),
    "nemotron": ("Nemotron 3", "<|im_end|>"),
    "olmo3": ("OLMo 3", EOS),
    "phi3": ("Phi-3, Phi-4", "<|end|>"),
    "phi4_mini": ("Phi-3, Phi-4", "<|end|>"),
    "phi4": ("Phi-3, Phi-4", "<|im_end|>"),
    "qwen": ("Qwen", "<|im_end|>"),
    "smollm": ("SmolLM2", "<|im_end|>"),
}


def family(name):
    if re.fullmatch(r"olmo3_instruct.*_training", name):
        return "OLMo 3", "<|im_end|>"
    return next(about for start, about in FAMILIES.items() if name.startswith(start))


def tokenizer(name):
    """Its end-of-sequence token is none of the template's own, as with a base model."""
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([BOS, EOS, *sorted({*_SPECIAL.findall(source)} - {BOS, EOS})])
    core.add_tokens(_PLAIN)
    first = [(BOS, core.token_to_id(BOS))]
    core.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=first)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=BOS, eos_token=EOS, chat_template=source)
