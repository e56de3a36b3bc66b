"""Follows a script's imports through its source, without running it."""

import ast
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from cofcallbacks.schema import MIB

# A second or two of parsing.
_SOURCE_BYTES_MOST = 2 * MIB


def _module_files(root: Path, name: str) -> list[Path]:
    parts = name.split(".") if name else []
    packages = [root.joinpath(*parts[:count], "__init__.py") for count in range(len(parts), 0, -1)]
    return [root.joinpath(*parts[:-1], f"{parts[-1]}.py"), *packages] if parts else [root / "__init__.py"]


def main_files(root: Path, name: str) -> list[Path]:
    """What `python -m name` may run."""
    return [*_module_files(root, name)[:1], *_module_files(root, f"{name}.__main__")]


def _imported(file: Path, nodes: list[ast.AST], roots: Sequence[Path]) -> Iterator[Path]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (path for alias in node.names for root in roots for path in _module_files(root, alias.name))
        elif isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names)]
            places = file.parents[node.level - 1 : node.level] if node.level else roots
            yield from (path for name in names for root in places for path in _module_files(root, name))


def _put_on_path(nodes: list[ast.AST]) -> Iterator[str]:
    """The texts in `sys.path.append(...)` and `sys.path.insert(...)`."""
    for call in (node for node in nodes if isinstance(node, ast.Call) and node.args):
        if getattr(call.func, "attr", "") in ("append", "insert") and ast.unparse(call.func).startswith("sys.path."):
            constants = (node.value for node in ast.walk(call.args[-1]) if isinstance(node, ast.Constant))
            yield from (text for text in constants if isinstance(text, str))


def follow_imports(scripts: Sequence[Path], folders: Sequence[Path]) -> Iterator[tuple[Path, list[ast.AST]]]:
    """Each file with its nodes, nearest first. Modules may be in `folders`, the first of which is the current one."""
    roots = list(dict.fromkeys([*(script.parent for script in scripts if script.is_file()), *folders]))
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
        added = (place / text for text in _put_on_path(nodes) for place in (file.parent, *folders[:1]))
        roots += [Path(os.path.normpath(root)) for root in added]
        waiting += _imported(file, nodes, roots)
        yield file, nodes
