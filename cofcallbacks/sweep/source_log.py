"""Notes a run's sources as it goes, from what capture/startup/cof_opened.py lists."""

import contextlib
import os
import re
import shutil
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from cofcallbacks.schema.sweep import Sources
from cofcallbacks.sweep import mentions
from cofcallbacks.sweep.imports import follow_imports, main_files
from cofcallbacks.sweep.sources import ABSENT, OUR_SITE, UNKNOWN, Site, digest_if_source, is_code

_GENERATED = (".git", ".triton", "torchinductor_", "torch_compile_cache")
_ENTRY = re.compile(r"(\w+) (\d+) (/.+)", re.DOTALL)


def _changed_ns(file: Path) -> int:
    try:
        return file.stat().st_ctime_ns
    except (OSError, ValueError):
        return 0


class SourceLog:
    """`words` are the command's arguments and the like: any of them may name a file."""

    def __init__(self, lists: Path, cwd: str, runs: Path, words: Sequence[str]) -> None:
        shutil.rmtree(lists, ignore_errors=True)
        lists.mkdir()
        self.env = {"COF_OPENED": str(lists)}
        self._lists, self._cwd, self._runs, self._words = lists, Path(cwd).resolve(), runs, words
        self._started_ns = _changed_ns(lists)  # By the file system's clock, which need not be this machine's.
        self._read_bytes: dict[Path, int] = {}
        self._sites: dict[str, Site] = {}
        self._sources = Sources(files={}, written=[], perhaps_written=[], packages={}, sites=[])
        self._named: dict[Path, int] = {}
        # Each entry's kind and file, with the time at which the file had last changed.
        self._taken: dict[tuple[str, Path], int] = {}
        self._saved_back: set[Path] = set()
        self._take_named(mentions.named_by_command(words, self._cwd))

    def _name(self, file: Path) -> str | None:
        """None for what a tool generates, and in the runs' own folders. torch.hub keeps real code in `.cache`."""
        name = os.path.relpath(file, self._cwd)
        caches = _GENERATED if file.suffix == ".py" else (*_GENERATED, ".cache")
        in_cache = any(folder.startswith(caches) for folder in Path(name).parts[:-1])
        is_ours = any(map(file.is_relative_to, (self._runs, self._runs.resolve(), Path("/dev"), Path("/proc"))))
        return None if in_cache or is_ours else name

    def _take_named(self, files: Iterable[Path]) -> None:
        for file in files:
            if file in self._named or not (name := self._name(file)):
                continue
            self._named[file] = _changed_ns(file)
            if self._named[file] and (digest := digest_if_source(file)):
                self._sources["files"][name] = digest
                if file.suffix in mentions.SHELL:
                    self._take_named(mentions.named_by_shell(file, self._cwd))

    def poll(self) -> None:
        for entries in self._lists.glob("*.list"):
            with entries.open("rb") as file:
                file.seek(self._read_bytes.get(entries, 0))
                *whole, unfinished = file.read().split(b"\0")
                self._read_bytes[entries] = file.tell() - len(unfinished)
            for entry in filter(None, (_ENTRY.fullmatch(os.fsdecode(entry)) for entry in whole)):
                kind, changed_ns, path = entry[1], int(entry[2]), Path(entry[3])
                if (kind, path) not in self._taken:
                    self._taken[kind, path] = changed_ns
                    self._take(kind, changed_ns, path)

    def _listed(self, *kinds: str) -> list[Path]:
        return [file for kind, file in self._taken if kind in kinds]

    def _take(self, kind: str, changed_ns: int, file: Path) -> None:
        if kind == "package":
            site = str(file.parent).replace(sysconfig.get_path("purelib"), OUR_SITE)
            if site not in self._sites:
                self._sites[site] = Site(site)
            self._sources["packages"] |= self._sites[site].versions_behind(file.name.partition(".")[0])
        elif kind == "loaded":
            self._take_afterwards(file)
        elif kind == "crowded" or not (name := self._name(file)):
            return
        elif kind == "written":
            self._sources["written"].append(name)
            if self._taken.get(("read", file)) and not is_code(file):
                self._saved_back.add(file)
        elif digest := digest_if_source(file):
            self._sources["files"][name] = digest if _changed_ns(file) == changed_ns else UNKNOWN
            # New since the run began. In code that is a person's edit, unless the command names it or it is gone.
            may_be_made = not is_code(file) or file in self._named or digest == ABSENT
            if changed_ns >= self._started_ns and may_be_made:
                self._sources["perhaps_written"].append(name)

    def _take_afterwards(self, file: Path) -> bool:
        """For a file that the run may have read at any time so far. Whether it is newly taken."""
        name = self._name(file)
        if (
            not name
            or name in self._sources["files"]
            or not _changed_ns(file)
            or not (digest := digest_if_source(file))
        ):
            return False
        is_new = _changed_ns(file) >= self._started_ns
        self._sources["files"][name] = UNKNOWN if is_new else digest
        self._sources["perhaps_written"] += [name] * is_new
        return True

    def _unheard_code(self) -> list[Path]:
        """What the command's scripts import, where no hook saw them run: under `python -I`, or another PYTHONPATH."""
        there = [file for file, changed_ns in self._named.items() if changed_ns]
        folders = [self._cwd, self._cwd / "src", *filter(Path.is_dir, there)]
        modules = mentions.modules_run_by(self._words, (file for file in there if file.suffix in mentions.SHELL))
        scripts = [file for file in there if file.suffix == ".py"]
        scripts += [file for name in modules for folder in folders for file in main_files(folder, name)]
        heard = set(self._listed("read", "loaded", "written"))
        return [file for file, _ in follow_imports([file for file in scripts if file not in heard], folders)]

    def _take_unseen(self) -> None:
        for folder in self._listed("crowded"):
            for file in mentions.unless_data(folder.iterdir()):
                if file.suffix in (*mentions.OPTIONAL, ".json", ".txt", ".xml"):
                    self._take_afterwards(file)
        unheard = self._unheard_code()
        for file in unheard:
            self._take_afterwards(file)
        # These may have read a config before a hook was there to see it.
        waiting = [*unheard, *(file for file in self._listed("loaded") if file.suffix == ".py")]
        waiting += [file for file in self._named if waiting and file.suffix in (".yaml", ".yml")]
        while waiting:
            waiting += filter(self._take_afterwards, mentions.configs_named_by(waiting.pop(), self._cwd))

    def _take_absent(self) -> None:
        used = [Path(os.path.normpath(self._cwd / name)) for name in self._sources["files"]]
        wanted = [file for file, before_ns in self._named.items() if not before_ns and mentions.may_appear(file)]
        wanted += [config for file in used for config in mentions.looked_for_by(file, self._cwd)]
        for file in wanted:
            if (name := self._name(file)) and digest_if_source(file) == ABSENT:
                self._sources["files"].setdefault(name, ABSENT)

    def _take_changed(self) -> None:
        for file, before_ns in self._named.items():
            if _changed_ns(file) in (0, before_ns) or file.is_dir() or not (name := self._name(file)):
                continue
            if not before_ns:
                self._sources["written"].append(name)
            elif ("read", file) not in self._taken and file.suffix not in mentions.SHELL:
                self._sources["perhaps_written"].append(name)
        updated = (file for file in self._listed("updatable") if _changed_ns(file) != self._taken["updatable", file])
        for file in {*self._saved_back, *updated}:
            if (name := self._name(file)) and (digest := digest_if_source(file)):
                self._sources["written"].append(name)
                self._sources.setdefault("saved_back", {})[name] = digest

    def finish(self, has_trained: bool = False) -> Sources:
        for step in (self.poll, self._take_unseen, self._take_absent, self._take_changed):
            with contextlib.suppress(OSError):
                step()
        shutil.rmtree(self._lists, ignore_errors=True)
        # A container's paths mean nothing here.
        if has_trained and not any(_changed_ns(file) for _, file in self._taken):
            self._sources["unheard"] = True
        self._sources["packages"].pop("cofcallbacks", None)
        self._sources["sites"] = list(self._sites)
        return self._sources
