"""A configuration's command line. It is an argument list throughout, so no value ever meets a shell."""

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from cofcallbacks.errors import suggest
from cofcallbacks.masking import is_credential
from cofcallbacks.sweep.axes import Configuration
from cofcallbacks.sweep.source import Problems

DEFAULT_COMMAND = ["${interpreter}", "${program}", "${args}"]

# `$${` is a literal `${`.
_MACRO = re.compile(r"\$(\$?)\{([^{}]*)\}")


def as_text(value: Any) -> str:
    """As W&B passes it."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def _pairs(prefix: str) -> Callable[[Configuration], list[str]]:
    return lambda configuration: [f"{prefix}{name}={as_text(value)}" for name, value in configuration.items()]


def _with_bare_flags(configuration: Configuration) -> list[str]:
    given = ((name, value) for name, value in configuration.items() if value is not False)
    return [f"--{name}" if value is True else f"--{name}={as_text(value)}" for name, value in given]


_LISTS: dict[str, Callable[[Configuration], list[str]]] = {
    "args": _pairs("--"),
    "args_no_hyphens": _pairs(""),
    "args_no_boolean_flags": _with_bare_flags,
    "args_json": lambda configuration: [as_text(configuration)],
    "args_append_hydra": _pairs("+"),
    "args_override_hydra": _pairs("++"),
}


def _macros(item: str) -> list[str]:
    return [name for escaped, name in _MACRO.findall(item) if not escaped]


def variables(template: Sequence[str]) -> dict[str, str]:
    """What `${envvar:NAME}` brings into the command, and so into a run's id. A new credential changes no result."""
    names = (
        macro.removeprefix("envvar:") for item in template for macro in _macros(item) if macro.startswith("envvar:")
    )
    return {f"${name}": os.environ.get(name, "") for name in names if not is_credential(name)}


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
    if template and not used & _LISTS.keys():
        for name in (name for name in names if f"params.{name}" not in used):
            problems.add("command", f"it never passes {name!r}. Add ${{args}} or ${{params.{name}}}.")


def build(template: Sequence[str], program: str | None, configuration: Configuration) -> list[str]:
    words = {"interpreter": sys.executable, "program": program or "", "env": "/usr/bin/env"}

    def substitute(match: re.Match[str]) -> str:
        escaped, macro = match.groups()
        if escaped:
            return f"${{{macro}}}"
        if macro.startswith("params."):
            return as_text(configuration[macro.removeprefix("params.")])
        return os.environ.get(macro.removeprefix("envvar:"), "") if macro.startswith("envvar:") else words[macro]

    command = []
    for item in template:
        expand_list = _LISTS.get(item[2:-1]) if item.startswith("${") and item.endswith("}") else None
        command += expand_list(configuration) if expand_list else [_MACRO.sub(substitute, item)]
    return command
