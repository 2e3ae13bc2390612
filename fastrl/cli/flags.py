"""Turns a config's fields into flags."""

import argparse
import difflib
import typing
from typing import Any, NoReturn

from fastrl.config.base import ALIASES, COMMON, Settings, group_of

GROUPS = (
    COMMON,
    "data",
    "data and rewards",
    "sampling",
    "algorithm",
    "importance weights",
    "loss",
    "optimiser and LoRA",
    "evaluation",
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fastrl: error: {message}; see {self.prog} --help\n")

    def flags(self, args: list[str]) -> dict[str, Any]:
        given, unknown = self.parse_known_args(args)
        if unknown:
            flag = unknown[0].partition("=")[0]
            similar = difflib.get_close_matches(flag, self._option_string_actions, 1)
            self.error(f"unknown argument {flag}" + (f" (did you mean {similar[0]}?)" if similar else ""))
        return vars(given)


def parser_for(config: type[Settings], command: str, without: tuple[str, ...] = ()) -> Parser:
    """Only flags that were given appear in the result, as text: the config converts and checks them."""
    parser = Parser(
        f"fastrl {command}",
        description=config.__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.usage = "%(prog)s [options]"
    fields = {name: field for name, field in config.model_fields.items() if name not in without}
    titles = dict.fromkeys(group_of(config, name) for name in fields)
    in_order = dict.fromkeys([*filter(titles.__contains__, GROUPS), *titles])
    groups = {title: parser.add_argument_group(title) for title in in_order}
    for name, field in fields.items():
        options: dict[str, Any] = {"help": field.description or ""}
        kinds = [field.annotation, *typing.get_args(field.annotation)]
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif literals := [kind for kind in kinds if typing.get_origin(kind) is typing.Literal]:
            options["metavar"] = "{" + ",".join(typing.get_args(literals[0])) + "}"
        else:
            options["metavar"] = (
                "N" if int in kinds else "X" if float in kinds else name.rpartition("_")[2].upper()
            )
            if typing.get_origin(field.annotation) is dict:
                options |= {"metavar": "NAME=VALUE", "nargs": "+", "action": "extend"}
            elif tuple in map(typing.get_origin, kinds):
                options |= {"nargs": "+", "action": "extend"}
        if field.default not in (None, ()) and not field.is_required() and not field.default_factory:
            shown = " ".join(field.default) if isinstance(field.default, tuple) else field.default
            options["help"] += f" Default: {shown}."
        names = [name, *(alias for alias in ALIASES if ALIASES[alias] == name)]
        flags = (f"--{spelling.replace('_', '-')}" for spelling in names)
        groups[group_of(config, name)].add_argument(*flags, **options)
    return parser
