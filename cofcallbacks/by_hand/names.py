"""Names that become the names of files."""

from pathlib import PurePath

from cofcallbacks.errors import InputError


def checked_name(name: str) -> str:
    if not isinstance(name, str) or not name or PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise InputError(f"{name!r} cannot name a file inside the output folder. Use a plain name, such as 'losses'.")
    return name


def printable(text: str) -> str:
    """A file's name may hold bytes that are no text, which the rows' encoder refuses."""
    return text.encode(errors="backslashreplace").decode()
