"""fastrl data"""

import re

import torch
from rich.console import Console
from rich.text import Text

from fastrl.chat import ChatFormat
from fastrl.cli.flags import parser_for
from fastrl.config.preview import PreviewConfig
from fastrl.data import preview
from fastrl.data.demonstrations import read_demonstrations
from fastrl.data.preferences import read_preferences
from fastrl.data.problems import read_problem_set
from fastrl.data.tokens import PolicyTokens, RewardTokens, length_limit
from fastrl.models.loading import Tokenizer, context_length, explained, load_config
from fastrl.train import setup

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


def run(args: list[str]) -> int:
    parser = parser_for(PreviewConfig, "data", without=("data", "seed", "device"))
    parser.usage = "%(prog)s FILE [options]"
    parser.add_argument("data", metavar="FILE", help=PreviewConfig.model_fields["data"].description)
    about = "Read the data as this command does. By default the names of its columns decide."
    parser.add_argument("--for", choices=("train", "sft", "reward", "dpo"), default=None, help=about)
    flags = parser.flags(args)
    chosen, config = flags.pop("for"), PreviewConfig(**flags)
    has_pairs = config.chosen_column or config.rejected_column
    command = chosen or ("dpo" if has_pairs else preview.likely_command(config.data))
    tokenizer = setup.load_tokenizer(config)
    seen = _preview(config, command, tokenizer)

    console = Console(soft_wrap=True)
    for sample in seen.samples:
        console.print(Text(f"--- {_visible(sample.title)}", "bold"))
        marked = console.color_system is None or console.no_color
        runs = ((_visible(text), is_target) for text, is_target in sample.runs(tokenizer))
        parts = ((f"⟦{t}⟧" if marked else t, "green") if is_target else t for t, is_target in runs)
        console.print(Text.assemble(*parts), end="\n\n")
    guessed = "" if chosen else " (--for chooses another command)"
    for line in (f"{config.data}: {seen.usable:,} usable by fastrl {command}{guessed}", *seen.summary()):
        console.print(Text(_visible(line)))
    return int(not seen.usable)


def _preview(config: PreviewConfig, command: str, tokenizer: Tokenizer) -> preview.Preview:
    options, context = config.columns_for(command), _context(config.model, tokenizer)
    if command == "train":
        problems, chat = (
            read_problem_set(config.data, **options),
            ChatFormat.of(tokenizer, config.chat_template),
        )
        return preview.of_problems(problems, chat, config.system_prompt, context, config.show)
    examples = (read_demonstrations if command == "sft" else read_preferences)(config.data, **options)
    limit = length_limit(config.max_length, context, config.model)
    if command == "reward":
        scored = RewardTokens(tokenizer, examples, limit, config.chat_template)
        return preview.of_reward_model(scored, config.show)
    tokens = PolicyTokens(tokenizer, examples, limit, config.chat_template, config.system_prompt)
    return preview.of_policy(tokens, config.show)


def _context(name: str, tokenizer: Tokenizer) -> int:
    """How many tokens the model reads, found without its weights."""
    from transformers import AutoModel

    config = load_config(name)
    with explained("model", name), torch.device("meta"):
        model = AutoModel.from_config(config)
    return context_length(model, tokenizer)


def _visible(text: str) -> str:
    return _CONTROL.sub(lambda control: ascii(control[0])[1:-1], text)
