"""A configuration's command line. It is an argument list throughout, so no value ever meets a shell."""

import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from cofcallbacks.errors import log, suggest
from cofcallbacks.masking import is_credential, mask
from cofcallbacks.sweep.arguments import as_text as as_text
from cofcallbacks.sweep.arguments import for_argparse, for_hydra, for_jsonargparse, joined
from cofcallbacks.sweep.axes import Configuration
from cofcallbacks.sweep.declarations import Option
from cofcallbacks.sweep.fingerprint import doubtful
from cofcallbacks.sweep.script_parser import ScriptParser, read_parser
from cofcallbacks.sweep.source import Problems

DEFAULT_COMMAND = ["${interpreter}", "${program}", "${args}"]

# `$${` is a literal `${`.
_MACRO = re.compile(r"\$(\$?)\{([^{}]*)\}")
# A whole item that gives one parameter its value, such as `--lr=${params.lr}`.
_ASSIGNMENT = re.compile(r"(--|\+{0,2})(\w[\w./@-]*)=\$\{params\.([^{}]*)\}")
_PARAMETER = re.compile(r"\$\{params\.([^{}]*)\}")


class _Script:
    """Writes parameters for the parser that the command's script uses."""

    def __init__(self, parser: ScriptParser) -> None:
        self._parser = parser
        self._warned: set[str] = set()
        # Hydra takes no --name=value, so it says nothing on who does.
        self._kind = next((kind for kind in parser.kinds if kind != "hydra"), None)
        if self._kind == "argparse" and not parser.options and "jsonargparse" in parser.kinds:
            self._kind = "jsonargparse"

    def option(self, name: str) -> Option:
        return self._parser.options.get(name, Option())

    def with_hyphens(self, name: str, value: Any) -> list[str]:
        if self._kind in ("argparse", "dataclasses"):
            return for_argparse(name, value, self.option(name))
        if self._kind is None and isinstance(value, list | None) and name not in self._warned:
            self._warned.add(name)
            log.warning(
                "The script's parser was not found, so %s is %s. "
                "${args_argparse} or ${args_jsonargparse} in `command` says which it is.",
                name,
                "left out where it is null" if value is None else "passed as one word of JSON",
            )
        if self._kind is None and value is None:
            return []
        return [f"--{name}={self.text(value)}"]

    def without_hyphens(self, name: str, value: Any) -> list[str]:
        """W&B has this form for Hydra. A script that collects such words with argparse wants no quotes."""
        is_hydra = "hydra" in self._parser.kinds or not self._parser.kinds
        return [f"{name}={for_hydra(value) if is_hydra else as_text(value)}"]

    def with_bare_flags(self, name: str, value: Any) -> list[str]:
        option = self.option(name)
        if value is False and option.default == "True" and option.action != "store_false":
            return self.with_hyphens(name, value)  # Left out, it would be true.
        return [f"--{name}"] if value is True else [] if value is False else self.with_hyphens(name, value)

    def text(self, value: Any) -> str:
        return for_jsonargparse(value) if self._kind == "jsonargparse" else as_text(value)

    def item(self, before: str, item: str, configuration: Configuration) -> list[str] | None:
        """The words for an item that is one option's value, or None for any other item."""
        if found := _ASSIGNMENT.fullmatch(item):
            prefix, name, value = found[1], found[2], configuration[found[3]]
            if prefix == "--" and self._kind:
                return self.with_hyphens(name, value)
            # Before the script, NAME=value is a variable for `env`.
            if prefix != "--" and "hydra" in self._parser.kinds and not before.endswith(("env", "${env}")):
                return [f"{prefix}{name}={for_hydra(value)}"]
        return None

    def pair(self, before: str, item: str, configuration: Configuration) -> list[str] | None:
        """The words for both of `--lr`, `${params.lr}`, where the value may change the option's form."""
        found, name = _PARAMETER.fullmatch(item), before.removeprefix("--")
        is_option = re.fullmatch(r"--\w[\w.-]*", before) and self.option(name).switch is None
        if found and is_option and self._kind in ("argparse", "dataclasses"):
            value = configuration[found[1]]
            return self.with_hyphens(name, value) if isinstance(value, list | bool | None) else None
        return None


# Every run of a grid has the same script.
@functools.lru_cache(maxsize=1)
def _script(words: tuple[str, ...], folder: Path) -> _Script:
    return _Script(read_parser(words, folder))


# Each gives the words for one parameter.
_FORMS: dict[str, Callable[[_Script, str, Any], list[str]]] = {
    "args": _Script.with_hyphens,
    "args_no_hyphens": _Script.without_hyphens,
    "args_no_boolean_flags": _Script.with_bare_flags,
    "args_argparse": lambda script, name, value: for_argparse(name, value, script.option(name)),
    "args_jsonargparse": lambda script, name, value: [f"--{name}={for_jsonargparse(value)}"],
    "args_append_hydra": lambda script, name, value: [f"+{name}={for_hydra(value)}"],
    "args_override_hydra": lambda script, name, value: [f"++{name}={for_hydra(value)}"],
}
_LISTS = (*_FORMS, "args_json")


def _macros(item: str) -> list[str]:
    return [name for escaped, name in _MACRO.findall(item) if not escaped]


def variables(template: Sequence[str]) -> dict[str, str]:
    """What `${envvar:NAME}` brings into the command, and so into a run's id. A new credential changes no result."""
    names = (
        macro.removeprefix("envvar:") for item in template for macro in _macros(item) if macro.startswith("envvar:")
    )
    values = {name: os.environ.get(name, "") for name in names}

    def counts(name: str, value: str) -> bool:
        is_setting = bool(value) and (mask(value, name) == value or any(doubtful(value, name)))
        return is_setting or not is_credential(name)

    return {f"${name}": value for name, value in values.items() if counts(name, value)}


def check(template: Sequence[str], names: Collection[str], has_program: bool, problems: Problems) -> None:
    known = ["interpreter", "program", "env", *_LISTS, *(f"params.{name}" for name in names)]
    for index, item in enumerate(template):
        for macro in _macros(item):
            if macro not in known and not macro.startswith("envvar:"):
                problems.add(f"command[{index}]", f"unknown macro ${{{macro}}}. {suggest(macro, known)}")
            elif macro in _LISTS and item != f"${{{macro}}}":
                problems.add(f"command[{index}]", f"${{{macro}}} must be an item of its own.")
            elif macro == "program" and not has_program:
                problems.add(f"command[{index}]", "${program} needs the key `program`.")
    used = {macro for item in template for macro in _macros(item)}
    if template and not used.intersection(_LISTS):
        for name in (name for name in names if f"params.{name}" not in used):
            problems.add("command", f"it never passes {name!r}. Add ${{args}} or ${{params.{name}}}.")


def build(template: Sequence[str], program: str | None, configuration: Configuration, folder: Path) -> list[str]:
    """`folder` is where the command starts."""
    words = {"interpreter": sys.executable, "program": program or "", "env": "/usr/bin/env"}
    script = _script(tuple(item.replace("${program}", program or "") for item in template), folder.absolute())

    def substitute(match: re.Match[str]) -> str:
        escaped, macro = match.groups()
        if escaped:
            return f"${{{macro}}}"
        if macro.startswith("params."):
            return script.text(configuration[macro.removeprefix("params.")])
        return os.environ.get(macro.removeprefix("envvar:"), "") if macro.startswith("envvar:") else words[macro]

    groups: list[list[str]] = []
    for before, item in zip(["", *template], template, strict=False):
        if form := _FORMS.get(item[2:-1]) if item.startswith("${") and item.endswith("}") else None:
            groups += [form(script, name, value) for name, value in configuration.items()]
        elif item == "${args_json}":
            groups.append([as_text(configuration)])
        elif (both := script.pair(before, item, configuration)) is not None:
            groups[-1] = both
        else:
            given = script.item(before, item, configuration)
            groups.append([_MACRO.sub(substitute, item)] if given is None else given)
    return joined(groups)
