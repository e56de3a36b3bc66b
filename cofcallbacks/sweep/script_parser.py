"""Finds which parser reads a script's command line, from its source and that of the modules beside it.

The parsers spell a list, a null and a flag each in their own way. The script is never run for this: importing it may
take minutes or start a training, and a login node may lack its packages.
"""

import ast
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cofcallbacks.sweep.declarations import Option, added_options, dataclass_fields, name_of
from cofcallbacks.sweep.imports import follow_imports, main_files

# The names that give a parser away. The first ones build on argparse, or are used beside it.
_MARKS = {
    "jsonargparse": {"jsonargparse", "LightningCLI", "LightningArgumentParser"},
    "dataclasses": {"HfArgumentParser", "TrlParser"},
    "hydra": {"hydra"},
    "argparse": {"argparse", "ArgumentParser"},
    "fire": {"Fire"},
}


@dataclass
class ScriptParser:
    # Nearest to the script first. Empty where none was found.
    kinds: list[str] = field(default_factory=list)
    options: dict[str, Option] = field(default_factory=dict)


def _kinds(nodes: list[ast.AST]) -> list[str]:
    names = {name_of(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            names |= {module.partition(".")[0] for module in modules}
    return [kind for kind, marks in _MARKS.items() if marks & names]


def read_parser(words: Sequence[str], folder: Path) -> ScriptParser:
    """`words` is the command without its parameters, and `folder` is where it starts."""
    scripts = [folder / word for index, word in enumerate(words) if index == 0 or word.endswith(".py")]
    for flag, name in itertools.pairwise(words):
        if flag in ("-m", "--module"):
            for root in (folder, folder / "src"):
                scripts += main_files(root, name)
    files = [nodes for _, nodes in follow_imports(scripts, [folder, folder / "src"])]
    kinds = list(dict.fromkeys(kind for nodes in files for kind in _kinds(nodes)))
    found = list(added_options(files))
    if found and set(kinds) <= {"hydra"}:  # A library made the parser, and the script adds to it.
        kinds.append("argparse")
    if "dataclasses" in kinds:
        found += [pair for nodes in files for pair in dataclass_fields(nodes)]
    return ScriptParser(kinds, dict(reversed(found)))
