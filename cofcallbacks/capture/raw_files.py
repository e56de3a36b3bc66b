"""Copies a tool's own files into the record, without the credentials on the command line."""

import html
import itertools
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from cofcallbacks.masking import mask_command, mask_text

_COMMAND_LINE = re.compile(r"cmd:|==\d+== Command:|\s*<line>Command:")
_XML_ARGUMENT = re.compile(r"(\s*<arg>)(.*)(</arg>\s*)", re.DOTALL)


def _spellings(secret: str) -> set[str]:
    """Valgrind escapes for the shell in its logs, and for XML in memcheck's."""
    for_shell = re.sub(r"([ \\<>])", r"\\\1", secret)
    return {secret, for_shell, html.escape(secret, quote=False), html.escape(for_shell, quote=False)}


def _masked_arguments(lines: Iterable[str], secrets: Collection[str]) -> Iterator[str]:
    """Memcheck lists a command with one argument a line."""
    parts = [found.groups() for found in map(_XML_ARGUMENT.fullmatch, lines) if found]
    shown = mask_command([argument for _, argument, _ in parts], secrets)
    return (opening + argument + closing for (opening, _, closing), argument in zip(parts, shown, strict=True))


def _masked_lines(lines: Iterable[str], secrets: Collection[str]) -> Iterator[str]:
    for line in lines:
        text, closing, rest = line.partition("</line>")
        yield mask_text(text, secrets) + closing + rest if _COMMAND_LINE.match(line) else line


def _copy_masked(source: Path, target: Path, secrets: Collection[str]) -> None:
    spelt = {spelling for secret in secrets for spelling in _spellings(secret)}
    with (
        source.open(encoding="utf-8", errors="surrogateescape") as lines,
        target.open("w", encoding="utf-8", errors="surrogateescape") as copy,
    ):
        for are_arguments, run in itertools.groupby(lines, lambda line: bool(_XML_ARGUMENT.fullmatch(line))):
            copy.writelines((_masked_arguments if are_arguments else _masked_lines)(run, spelt))


def keep_raw_files(staging: Path, part: Path, secrets: Collection[str]) -> None:
    for source in staging.iterdir():
        if re.search(r"\.(out|log)\.\d+", source.name):
            _copy_masked(source, part / source.name, secrets)
        else:
            shutil.move(source, part / source.name)
