"""Finds which parser reads a script's command line, from its source and that of the modules beside it.

The parsers spell a list, a null and a flag each in their own way. The script is never run for this: importing it may
take minutes or start a training, and a login node may lack its packages.
"""

import ast
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cofcallbacks.schema import MIB

# A second or two of parsing. The parser is set up near the script.
_SOURCE_BYTES_MOST = 2 * MIB
# The names that give a parser away. The first ones build on argparse, or are used beside it.
_MARKS = {
    "jsonargparse": {"jsonargparse", "LightningCLI", "LightningArgumentParser"},
    "dataclasses": {"HfArgumentParser", "TrlParser"},
    "hydra": {"hydra"},
    "argparse": {"argparse", "ArgumentParser"},
    "fire": {"Fire"},
}


@dataclass(frozen=True)
class Option:
    """An option of argparse, as far as its declaration tells. By default, one that was not found."""

    action: str = "store"
    takes_words: bool = True
    type: str = ""
    # The texts among its choices, and those in the function that converts it.
    texts: frozenset[str] = frozenset()
    # For an option that takes no value: the value that it stands for.
    flag_means: bool | None = None


@dataclass
class ScriptParser:
    # Nearest to the script first. Empty where none was found.
    kinds: list[str] = field(default_factory=list)
    options: dict[str, Option] = field(default_factory=dict)


def _module_files(root: Path, name: str) -> list[Path]:
    parts = name.split(".") if name else []
    packages = [root.joinpath(*parts[:count], "__init__.py") for count in range(len(parts), 0, -1)]
    return [root.joinpath(*parts[:-1], f"{parts[-1]}.py"), *packages] if parts else [root / "__init__.py"]


def _imported(file: Path, nodes: list[ast.AST], roots: Sequence[Path]) -> Iterator[Path]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (path for alias in node.names for root in roots for path in _module_files(root, alias.name))
        elif isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names)]
            places = file.parents[node.level - 1 : node.level] if node.level else roots
            yield from (path for name in names for root in places for path in _module_files(root, name))


def _sources(scripts: list[Path], folder: Path) -> Iterator[list[ast.AST]]:
    """The nodes of each file, in the order of their distance from the script."""
    roots = list(dict.fromkeys([*(script.parent for script in scripts if script.is_file()), folder, folder / "src"]))
    waiting, seen, left_bytes = list(scripts), set[Path](), _SOURCE_BYTES_MOST
    while waiting:
        file = waiting.pop(0)
        try:
            if file in seen or not file.is_file() or file.stat().st_size > left_bytes:
                continue
            seen.add(file)
            left_bytes -= file.stat().st_size
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about the user's code, whose run will show them.
                nodes = list(ast.walk(ast.parse(file.read_bytes())))
        except (OSError, SyntaxError, ValueError, RecursionError):
            continue
        waiting += _imported(file, nodes, roots)
        yield nodes


def _name(node: ast.AST | None) -> str:
    if isinstance(node, ast.Constant):
        return str(node.value)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _kinds(nodes: list[ast.AST]) -> list[str]:
    names = {_name(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            names |= {module.partition(".")[0] for module in modules}
    return [kind for kind, marks in _MARKS.items() if marks & names]


def _texts(*trees: ast.AST | None) -> frozenset[str]:
    nodes = (node for tree in trees if tree for node in ast.walk(tree))
    return frozenset(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def _flag_means(given: dict[str | None, ast.expr]) -> bool | None:
    action, default = _name(given.get("action")), _name(given.get("default"))
    if action == "BooleanOptionalAction" or (action == "store_true" and default != "True"):
        return True
    if action == "store_false" and default != "False":
        return "dest" in given  # --no-cuda with dest="cuda" is true where it is given; a plain --cuda is false.
    return None


def _added_options(nodes: list[ast.AST]) -> Iterator[tuple[str, Option]]:
    functions = {node.name: node for node in reversed(nodes) if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Call) and _name(node.func) == "add_argument":
            given = {keyword.arg: keyword.value for keyword in node.keywords}
            converter = given.get("type")
            option = Option(
                _name(given.get("action")) or "store",
                None in given or ("nargs" in given and _name(given["nargs"]) not in ("?", "None")),
                _name(converter),
                _texts(given.get("choices"), converter, functions.get(_name(converter))),
                _flag_means(given),
            )
            yield from ((flag[2:], option) for flag in map(_name, node.args) if flag.startswith("--"))


def _fields(nodes: list[ast.AST]) -> Iterator[tuple[str, Option]]:
    """HfArgumentParser hands a `str` field on as one text, which the script may then read as JSON."""
    for member in (member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body):
        if isinstance(member, ast.AnnAssign):
            is_text = ast.unparse(member.annotation).replace("typing.", "") in ("str", "str | None", "Optional[str]")
            yield _name(member.target), Option(takes_words=not is_text)


def read_parser(words: Sequence[str], folder: Path) -> ScriptParser:
    """`words` is the command without its parameters, and `folder` is where it starts."""
    scripts = [folder / word for index, word in enumerate(words) if index == 0 or word.endswith(".py")]
    for flag, name in itertools.pairwise(words):
        if flag in ("-m", "--module"):
            for root in (folder, folder / "src"):
                scripts += [*_module_files(root, name)[:1], *_module_files(root, f"{name}.__main__")]
    files = list(_sources(scripts, folder))
    kinds = list(dict.fromkeys(kind for nodes in files for kind in _kinds(nodes)))
    found = [pair for nodes in files for pair in _added_options(nodes)]
    if found and set(kinds) <= {"hydra"}:  # A library made the parser, and the script adds to it.
        kinds.append("argparse")
    if "dataclasses" in kinds:
        found += [pair for nodes in files for pair in _fields(nodes)]
    return ScriptParser(kinds, dict(reversed(found)))
