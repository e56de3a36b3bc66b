"""Reads the small files of /proc and /sys."""

import os

_CHUNK_BYTES = 2**16


def read(path: str | os.PathLike[str]) -> str:
    """Empty where it cannot be read. Each system call takes the GIL from the training, and `open` makes more."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            chunks = [os.read(file, _CHUNK_BYTES)]
            while len(chunks[-1]) == _CHUNK_BYTES:
                chunks.append(os.read(file, _CHUNK_BYTES))
        finally:
            os.close(file)
    except OSError:
        return ""
    return b"".join(chunks).decode(errors="replace")
