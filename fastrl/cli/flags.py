"""Turns a config's fields into flags."""

import argparse
import difflib
import typing
from typing import Any, NoReturn

from pydantic import BaseModel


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


def parser_for(config: type[BaseModel], command: str) -> Parser:
    """Only flags that were given appear in the result, as text: the config converts and checks them."""
    parser = Parser(
        f"fastrl {command}",
        description=config.__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.usage = "%(prog)s [options]"
    for name, field in config.model_fields.items():
        options: dict[str, Any] = {"help": field.description or ""}
        kinds = [field.annotation, *typing.get_args(field.annotation)]
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif typing.get_origin(field.annotation) is typing.Literal:
            options["metavar"] = "{" + ",".join(typing.get_args(field.annotation)) + "}"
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
        parser.add_argument(f"--{name.replace('_', '-')}", **options)
    return parser
