"""Copies a tool's own files into the record, without the credentials on the command line."""

import html
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from cofcallbacks.masking import MASK, is_credential, mask_text

_COMMAND_LINE = re.compile(r"cmd:|==\d+== Command:|\s*<line>Command:")
_XML_ARGUMENT = re.compile(r"(\s*<arg>)(.*)(</arg>\s*)", re.DOTALL)


def _spellings(secret: str) -> set[str]:
    """Valgrind escapes for the shell in its logs, and for XML in memcheck's."""
    for_shell = re.sub(r"([ \\<>])", r"\\\1", secret)
    return {secret, for_shell, html.escape(secret, quote=False), html.escape(for_shell, quote=False)}


def _copy_masked(source: Path, target: Path, secrets: Collection[str]) -> None:
    spelt = {spelling for secret in secrets for spelling in _spellings(secret)}
    flag = ""
    with (
        source.open(encoding="utf-8", errors="surrogateescape") as lines,
        target.open("w", encoding="utf-8", errors="surrogateescape") as copy,
    ):
        for line in lines:
            if argument := _XML_ARGUMENT.fullmatch(line):
                follows_flag = flag.startswith("-") and "=" not in flag and is_credential(flag)
                flag = argument[2]
                line = argument[1] + (MASK if follows_flag else mask_text(flag, spelt)) + argument[3]
            elif _COMMAND_LINE.match(line):
                text, closing, rest = line.partition("</line>")
                line = mask_text(text, spelt) + closing + rest
            copy.write(line)


def keep_raw_files(staging: Path, part: Path, secrets: Collection[str]) -> None:
    for source in staging.iterdir():
        if re.search(r"\.(out|log)\.\d+", source.name):
            _copy_masked(source, part / source.name, secrets)
        else:
            shutil.move(source, part / source.name)
