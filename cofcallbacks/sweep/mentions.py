"""The files that a script or a config speaks of. They stand in for what no hook can see a run use."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from cofcallbacks.schema import MIB

SHELL = (".sh", ".bash")
# JSON is not among them: one that is missing is most often an output.
OPTIONAL = (*SHELL, ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".env")

_SEPARATORS = re.compile(r"""[\s=,@;'"`\[\]()]+""")
# What is left of `$DIR/`, `${BASH_SOURCE%/*}/` or `$(dirname "$0")/` at the start of a word.
_COMPUTED_FOLDER = re.compile(r"(?:.*\}|\$\w+)?/+")
_CONFIG_NAME = re.compile(r"(?<![\w./-])[\w./-]{1,200}\.(?:ya?ml|toml|ini|cfg|gin|env|json)\b")
_HYDRA_FOLDER = re.compile(r"""\bconfig_(?:path|dir)\s*=\s*['"]([^'"\n]+)['"]""")
_HYDRA_OPTIONAL = re.compile(r"\boptional +/?([\w/-]+)(?:@[\w.]*)? *: *([\w.-]+)")
_ASKS_IF_THERE = re.compile(r"\b(?:exists|isfile|is_file)\(")
# A folder with more than this is a data set.
_FILES_MOST = 300
_BYTES_MOST = 2 * MIB


def _at(folders: Iterable[Path], names: Iterable[str]) -> set[Path]:
    pairs = itertools.product(folders, names)
    return {Path(os.path.normpath(folder / os.path.expanduser(name))) for folder, name in pairs}  # noqa: PTH111  (Path's raises)


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8", "replace")
    except OSError:
        return ""


def _words(texts: Iterable[str]) -> set[str]:
    words = {word for text in texts for word in (text, text.partition("=")[2], *_SEPARATORS.split(text))}
    words |= {folder for word in words for folder in word.split(":")}  # As in PYTHONPATH.
    return words | {word[found.end() :] for word in words if (found := _COMPUTED_FOLDER.match(word))}


def named_by_command(texts: Iterable[str], cwd: Path) -> set[Path]:
    """Any word may name a file or a folder."""
    return _at([cwd], _words(texts))


def named_by_shell(script: Path, cwd: Path) -> set[Path]:
    """A folder that the script computes is taken to be its own, or the one in which it starts."""
    return _at([cwd, script.parent], _words([_text(script)]))


def modules_run_by(texts: Iterable[str], shell_scripts: Iterable[Path]) -> list[str]:
    return re.findall(r"""\s(?:-m|--module)\s+['"]?(\w[\w.]*)""", " ".join([*texts, *map(_text, shell_scripts)]))


def may_appear(file: Path) -> bool:
    """Whether a word that names no file is an absent config. Its name gets stored, so a URL must not pass for one."""
    return file.suffix in OPTIONAL and bool(re.fullmatch(r"[\w.-]+", file.name)) and os.path.isdir(file.parent)  # noqa: PTH112  (Path's raises)


def looked_for_by(file: Path, cwd: Path) -> set[Path]:
    """The configs that a run would read if they were there. Python has no audit event for asking."""
    if file.suffix in (".yaml", ".yml"):
        names = [f"{group}/{name.removesuffix('.yaml')}.yaml" for group, name in _HYDRA_OPTIONAL.findall(_text(file))]
        return _at(file.parents[:2], names)
    if file.suffix == ".py" and _ASKS_IF_THERE.search(text := _text(file)):
        return _at([cwd, file.parent], (name for name in _CONFIG_NAME.findall(text) if name.endswith(OPTIONAL)))
    return set()


def unless_data(files: Iterator[Path]) -> list[Path]:
    try:
        first = list(itertools.islice(files, _FILES_MOST + 1))
        return first if len(first) <= _FILES_MOST and sum(file.lstat().st_size for file in first) <= _BYTES_MOST else []
    except OSError:
        return []


def configs_named_by(file: Path, cwd: Path) -> set[Path]:
    text = _text(file)
    found = _at([cwd, file.parent], _CONFIG_NAME.findall(text))
    for folder in _at([file.parent], _HYDRA_FOLDER.findall(text)):
        # Beside the script, the folders below are not Hydra's alone.
        found.update(unless_data(folder.glob("*.yaml") if cwd.is_relative_to(folder) else folder.rglob("*.yaml")))
    return found
