"""Which code, config files and installed packages a run uses. The supervisor takes their digests as the run goes."""

import contextlib
import hashlib
import os
import re
import shutil
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from cofcallbacks.masking import is_credential
from cofcallbacks.schema import MIB
from cofcallbacks.sweep.fingerprint import code_without_credentials, config_without_credentials

ABSENT, UNKNOWN = "absent", "unknown"
OUR_SITE = "${site}"

_CODE = (".py", ".so", ".cu", ".cpp")
_CACHES = (".cache", ".git", ".triton", "torchinductor_")
_CONFIG_BYTES_MOST = MIB
_ENTRY = re.compile(r"(\w+) (\d+) (/.+)", re.DOTALL)
_SEPARATORS = re.compile(r"""[\s=,@;'"\[\]()]+""")


class Sources(TypedDict):
    """Paths are relative to the folder in which the run starts, so that a project can move."""

    files: dict[str, str]
    # What the run wrote, and what changed during the run without our seeing who wrote it.
    written: list[str]
    perhaps_written: list[str]
    packages: dict[str, str]
    sites: list[str]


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


def _changed_ns(file: Path) -> int:
    try:
        return file.stat().st_ctime_ns
    except (OSError, ValueError):
        return 0


class _Site:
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


class SourceLog:
    """`words` are the command's arguments and the like: any of them may name a file."""

    def __init__(self, lists: Path, cwd: str, runs: Path, words: Iterable[str]) -> None:
        shutil.rmtree(lists, ignore_errors=True)
        lists.mkdir()
        self.env = {"COF_OPENED": str(lists)}
        self._lists, self._cwd, self._runs = lists, Path(cwd).resolve(), runs
        self._started_ns = _changed_ns(lists)  # By the file system's clock, which need not be this machine's.
        self._read_bytes: dict[Path, int] = {}
        self._sites: dict[str, _Site] = {}
        self._sources = Sources(files={}, written=[], perhaps_written=[], packages={}, sites=[])
        self._named: dict[Path, int] = {}
        self._taken: set[tuple[str, Path]] = set()
        self._take_named(words)

    def _name(self, file: Path) -> str | None:
        """None in a cache, and in the runs' own folders."""
        name = os.path.relpath(file, self._cwd)
        in_cache = any(folder.startswith(_CACHES) for folder in Path(name).parts[:-1])
        is_ours = any(map(file.is_relative_to, (self._runs, self._runs.resolve()))) or file.parts[1:2] in (
            ("dev",),
            ("proc",),
        )
        return None if in_cache or is_ours else name

    def _take_named(self, words: Iterable[str]) -> None:
        for word in {part for whole in words for part in (whole, whole.partition("=")[2], *_SEPARATORS.split(whole))}:
            file = Path(os.path.normpath(self._cwd / os.path.expanduser(word)))  # noqa: PTH111  (Path's raises)
            if file in self._named or not (name := self._name(file)):
                continue
            self._named[file] = _changed_ns(file)
            if self._named[file] and (digest := digest_if_source(file)):
                self._sources["files"][name] = digest
                if file.suffix == ".sh":
                    self._take_named([file.read_text("utf-8", "replace")])

    def poll(self) -> None:
        for entries in self._lists.glob("*.list"):
            with entries.open("rb") as file:
                file.seek(self._read_bytes.get(entries, 0))
                *whole, unfinished = file.read().split(b"\0")
                self._read_bytes[entries] = file.tell() - len(unfinished)
            for entry in filter(None, (_ENTRY.fullmatch(os.fsdecode(entry)) for entry in whole)):
                kind, changed_ns, path = entry.groups()
                if (kind, Path(path)) not in self._taken:
                    self._taken.add((kind, Path(path)))
                    self._take(kind, int(changed_ns), Path(path))

    def _take(self, kind: str, changed_ns: int, file: Path) -> None:
        if kind == "package":
            site = str(file.parent).replace(sysconfig.get_path("purelib"), OUR_SITE)
            if site not in self._sites:
                self._sites[site] = _Site(site)
            self._sources["packages"] |= self._sites[site].versions_behind(file.name.partition(".")[0])
        elif not (name := self._name(file)):
            return
        elif kind == "written":
            self._sources["written"].append(name)
        elif digest := digest_if_source(file):
            self._sources["files"][name] = digest if _changed_ns(file) == changed_ns else UNKNOWN
            # New since the run began. In code that is a person's edit, unless the command names it or it is gone.
            may_be_made = not is_code(file) or file in self._named or digest == ABSENT
            if changed_ns >= self._started_ns and may_be_made:
                self._sources["perhaps_written"].append(name)

    def finish(self) -> Sources:
        with contextlib.suppress(OSError):
            self.poll()
        shutil.rmtree(self._lists, ignore_errors=True)
        for file, before_ns in self._named.items():
            if _changed_ns(file) in (0, before_ns) or file.is_dir() or not (name := self._name(file)):
                continue
            if not before_ns:
                self._sources["written"].append(name)
            elif ("read", file) not in self._taken and file.suffix != ".sh":
                self._sources["perhaps_written"].append(name)
        self._sources["packages"].pop("cofcallbacks", None)
        self._sources["sites"] = list(self._sites)
        return self._sources
