"""The code, config files and installed packages that a run uses, and their digests."""

import contextlib
import hashlib
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from cofcallbacks.masking import is_credential
from cofcallbacks.schema import MIB
from cofcallbacks.sweep.fingerprint import code_without_credentials, config_without_credentials

ABSENT, UNKNOWN = "absent", "unknown"
OUR_SITE = "${site}"

_CODE = (".py", ".so", ".cu", ".cpp")
_CONFIG_BYTES_MOST = MIB


def is_code(file: Path) -> bool:
    return file.suffix in _CODE


def without_credentials(file: Path) -> bytes:
    content = file.read_bytes()
    if b"\0" in content:
        return content
    text = content.decode("utf-8", "surrogateescape")
    text = code_without_credentials(text) if is_code(file) else config_without_credentials(text)
    return text.encode("utf-8", "surrogateescape")


def digest_of_files(files: Iterable[str | Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(without_credentials(Path(file)))
    return digest.hexdigest()[:12]


def digest_if_source(file: Path) -> str | None:
    """None for what is neither code nor a config: data, weights, or a file of credentials."""
    try:
        if not file.is_file():
            return None if file.exists() else ABSENT
        if not is_code(file) and (
            is_credential(file.stem) or file.stat().st_size > _CONFIG_BYTES_MOST or b"\0" in file.read_bytes()
        ):
            return None
        return digest_of_files([file])
    except OSError:
        return None


def installed(site: str) -> dict[str, tuple[str, Path]]:
    """Each distribution's version and its folder of metadata. Listing them takes a hundredth of importlib's time."""
    found = Path(site.replace(OUR_SITE, sysconfig.get_path("purelib"))).glob("*-*.dist-info")
    return {info.stem.partition("-")[0].lower(): (info.stem.partition("-")[2], info) for info in sorted(found)}


class Site:
    def __init__(self, folder: str) -> None:
        self._installed = installed(folder)
        self._listed: dict[str, set[str]] | None = None

    def versions_behind(self, module: str) -> dict[str, str]:
        if module.lower() in self._installed:
            return {module.lower(): self._installed[module.lower()][0]}
        if self._listed is None:  # As for yaml, PIL and sklearn, whose distributions have other names.
            self._listed = {}
            for name, (_, info) in self._installed.items():
                with contextlib.suppress(OSError):
                    record = (info / "RECORD").read_text("utf-8", "replace")
                    self._listed[name] = set(re.findall(r"\n(\w+)[/.]", "\n" + record))
        return {name: self._installed[name][0] for name, modules in self._listed.items() if module in modules}
