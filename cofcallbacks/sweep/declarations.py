"""What a script's calls of argparse, and its dataclasses, say about each option."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

_UNSETTLED = "known only when the script runs"
_CONSTS = {"store_true": "True", "store_false": "False", "BooleanOptionalAction": "True"}
_DEFAULTS = {"store_true": "False", "store_false": "True"}
_OPPOSITES = {"True": "False", "False": "True"}


class Switch(NamedTuple):
    """The words for each value of an option that takes none. None where no words are known to give it."""

    when_true: tuple[str, ...] | None
    when_false: tuple[str, ...] | None


@dataclass(frozen=True)
class Option:
    """An option of argparse, as far as its declaration tells. By default, one that was not found."""

    action: str = "store"
    takes_words: bool = True
    # It takes words up to the next option, however many.
    is_greedy: bool = True
    type: str = ""
    # The texts among its choices, and those in the function that converts it.
    texts: frozenset[str] = frozenset()
    # As source code.
    default: str = "None"
    switch: Switch | None = None


class _Declared(NamedTuple):
    flags: list[str]
    dest: str
    # What giving it stores, as source code. None for an option that takes a value.
    const: str | None
    option: Option


def name_of(node: ast.AST | None) -> str:
    if isinstance(node, ast.Constant):
        return str(node.value)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _code(node: ast.AST | None, otherwise: str = "None") -> str:
    return otherwise if node is None else "None" if name_of(node) == "SUPPRESS" else ast.unparse(node)


def _texts(*trees: ast.AST | None) -> frozenset[str]:
    nodes = (node for tree in trees if tree for node in ast.walk(tree))
    return frozenset(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def _calls(nodes: list[ast.AST], method: str) -> list[ast.Call]:
    calls = (node for node in nodes if isinstance(node, ast.Call) and name_of(node.func) == method)
    return sorted(calls, key=lambda call: (call.lineno, call.col_offset))


def _declared(nodes: list[ast.AST], overrides: Sequence[ast.keyword]) -> Iterator[_Declared]:
    functions = {node.name: node for node in reversed(nodes) if isinstance(node, ast.FunctionDef)}
    set_here = [keyword for call in _calls(nodes, "set_defaults") for keyword in call.keywords]
    defaults: dict[str, str] = {}
    for call in _calls(nodes, "add_argument"):
        flags = sorted((flag for flag in map(name_of, call.args) if flag[:1] == "-"), key=lambda flag: flag[:2] != "--")
        if not flags:
            continue
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        action, converter = name_of(given.get("action")) or "store", given.get("type")
        dest = name_of(given.get("dest")) or flags[0].lstrip("-").replace("-", "_")
        # An explicit default beats only a set_defaults that comes before it.
        beaten = [keyword for keyword in set_here if keyword.lineno < call.lineno and "default" in given]
        later = {_code(keyword.value) for keyword in overrides if keyword.arg == dest and keyword not in beaten}
        default = _UNSETTLED if len(later) > 1 else next(iter(later), None)
        # Of the options that share a variable, the first gives its default.
        default = defaults.setdefault(dest, default or _code(given.get("default"), _DEFAULTS.get(action, "None")))
        count = name_of(given.get("nargs")) if "nargs" in given else "None"
        takes_words = None in given or count not in ("?", "None")
        texts = _texts(given.get("choices"), converter, functions.get(name_of(converter)))
        option = Option(action, takes_words, not count.isdigit(), name_of(converter), texts, default)
        const = _code(given.get("const")) if action == "store_const" else _CONSTS.get(action)
        yield _Declared(flags, dest, const, option)


def _switch(name: str, own: _Declared, everyone: Sequence[_Declared], default: str) -> Switch:
    """A parameter that has its variable's name says what the variable holds. Any other says if the flag is given."""
    flag = f"--{name}" if f"--{name}" in own.flags else own.flags[0]
    if own.option.action == "BooleanOptionalAction":
        return Switch((flag,), (f"--no-{flag[2:]}",))
    opposite = _OPPOSITES.get(own.const or "")
    twin = next(((it.flags[0],) for it in everyone if opposite and (it.dest, it.const) == (own.dest, opposite)), None)
    undone: tuple[str, ...] | None
    if opposite is None:  # Such as `const=torch.float16`.
        undone = None if default in (own.const, _UNSETTLED) else ()
    elif default == opposite or (default in ("None", "0") and opposite == "False" and not twin):
        undone = ()
    else:
        undone = twin
    is_inverted = own.const == "False" and name.replace("-", "_") == own.dest
    return Switch(undone, (flag,)) if is_inverted else Switch((flag,), undone)


def added_options(files: Sequence[list[ast.AST]]) -> Iterator[tuple[str, Option]]:
    """By name, the likeliest first. A switch also goes by the name of its variable."""
    overrides = [keyword for nodes in files for call in _calls(nodes, "set_defaults") for keyword in call.keywords]
    # `set_defaults(**config)` may turn any switch on.
    are_defaults_loaded = any(keyword.arg is None for keyword in overrides)
    everyone = [declared for nodes in files for declared in _declared(nodes, overrides)]
    names = [(flag[2:], declared) for declared in everyone for flag in declared.flags if flag.startswith("--")]
    for name, declared in [*names, *((it.dest, it) for it in everyone if it.const in _OPPOSITES)]:
        option = declared.option
        if declared.const:
            default = _UNSETTLED if are_defaults_loaded else option.default
            option = replace(option, default=default, switch=_switch(name, declared, everyone, default))
        yield name, option


def _field_default(value: ast.expr | None) -> str:
    if not (isinstance(value, ast.Call) and name_of(value.func) == "field"):
        return _code(value)
    given = {keyword.arg: keyword.value for keyword in value.keywords}
    return f"made by {_code(given['default_factory'])}" if "default_factory" in given else _code(given.get("default"))


def dataclass_fields(nodes: list[ast.AST]) -> Iterator[tuple[str, Option]]:
    """HfArgumentParser hands a `str` field on as one text, which the script may then read as JSON."""
    for kind in (node for node in nodes if isinstance(node, ast.ClassDef) and node.decorator_list):
        for member in (member for member in kind.body if isinstance(member, ast.AnnAssign)):
            is_text = ast.unparse(member.annotation).replace("typing.", "") in ("str", "str | None", "Optional[str]")
            yield name_of(member.target), Option(takes_words=not is_text, default=_field_default(member.value))
