"""MkDocs hooks that write the reference of the settings and the commands from the code."""

import contextlib
import html
import io
import json
import typing
from collections.abc import Iterator
from typing import Any

from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter

from fastrl.cli import COMMANDS, main
from fastrl.cli.flags import GROUPS
from fastrl.config.base import ALIASES, COMMON, Settings, group_of, traits
from fastrl.train import DpoConfig, EvalConfig, RewardConfig, SftConfig, TrainConfig

CONFIGS = {
    "train": TrainConfig,
    "eval": EvalConfig,
    "sft": SftConfig,
    "reward": RewardConfig,
    "dpo": DpoConfig,
}


def on_files(files: Files, config: Any) -> None:
    files.append(File.generated(config, "pygments.css", content=HtmlFormatter().get_style_defs(".highlight")))


def on_page_markdown(markdown: str, **_: Any) -> str:
    for marker, write in {"<!-- settings -->": settings, "<!-- commands -->": commands}.items():
        if marker in markdown:
            markdown = markdown.replace(marker, "\n".join(write()))
    return markdown


def settings() -> Iterator[str]:
    for command, config in CONFIGS.items():
        yield f"\n## fastrl {command}\n\n{config.__doc__} In Python, its config is `{config.__name__}`."
        groups: dict[str, list[str]] = {title: [] for title in GROUPS}
        for name in config.model_fields:
            groups.setdefault(group_of(config, name), []).append(row(config, name))
        for title, rows in filter(lambda group: group[1], groups.items()):
            yield f"\n### {title[0].upper()}{title[1:]}\n\n| Setting | Default | Meaning |\n|---|---|---|"
            yield from rows


def row(config: type[Settings], name: str) -> str:
    field, known = config.model_fields[name], traits(config, name)
    default = "required" if field.is_required() else ""
    if not default and field.default not in (None, ()) and not field.default_factory:
        default = f"`{json.dumps(field.default)}`"
    sentences = [html.escape(" ".join((field.description or "").split()), quote=False)]
    for kind in (field.annotation, *typing.get_args(field.annotation)):
        if typing.get_origin(kind) is typing.Literal:
            sentences.append(f"The choices are {', '.join(f'`{x}`' for x in typing.get_args(kind))}.")
    if known.unused:
        sentences.append(f"It has no effect {', or '.join(case.why for case in known.unused)}.")
    sentences += [f"It may be spelt `{alias}`." for alias, meant in ALIASES.items() if meant == name]
    resumable = known.may_change and config is not EvalConfig
    return f"| `{name}`{' ↻' * resumable} | {default} | {' '.join(sentences)} |"


def commands() -> Iterator[str]:
    for command in COMMANDS:
        if command in CONFIGS:
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            main([command, "--help"])
        text = printed.getvalue()
        if command == "plan":  # the rest are the settings of train
            text = text.partition(f"\n{COMMON}:")[0]
        yield f"\n## fastrl {command}\n\n```text\n{text}```"
