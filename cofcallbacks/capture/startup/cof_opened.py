"""Lists the code and the config files that a process of a sweep's run opens. sweep/source_log.py reads it.

This runs in any interpreter that the command starts, so it imports nothing that Python has not loaded already.
An entry is `KIND CHANGED_NS PATH` and a NUL. The kinds are `read`, `written`, `updatable` (opened with `r+`),
`loaded` (imported before the hook was there), `crowded` (a folder of which not all is listed) and `package`.
"""

# pathlib would add 10 ms to every process's start.
# ruff: noqa: PTH100, PTH110, PTH116, PTH118, PTH120, PTH123
from __future__ import annotations

import os
import sys

_CODE = (".py", ".so")
_CONFIGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".libsonnet", ".xml")
_TRACKED = (*_CODE, *_CONFIGS, ".env", ".args", ".txt", ".jinja", ".cu", ".cpp")
_EVENTS = frozenset(("open", "exec", "import", "os.rename"))
_SITES = ("/site-packages/", "/dist-packages/")
# A folder with more files than this is a data set, and no step may pay for listing it.
_CONFIGS_A_FOLDER_MOST = 32
_CONFIGS_MOST = 500
_ENTRIES_MOST = 10_000


def _kind(event: str, flags: object) -> str:
    if event == "os.rename":
        return "written"
    if not isinstance(flags, int) or not flags & os.O_ACCMODE:
        return "loaded" if event == "loaded" else "read"
    return "updatable" if flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC) == os.O_RDWR else "written"


class _Opened:
    def __init__(self, folder: str) -> None:
        self._list = os.path.join(folder, f"{os.uname().nodename}.list")
        ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        self._skipped = (os.path.dirname(os.__file__) + "/", ours + "/", "/proc/", "/sys/", "/dev/", "/etc/")
        self._seen: set[tuple[str, str]] = set()
        self._configs: dict[tuple[str, str], int] = {}
        self._configs_left = _CONFIGS_MOST
        os.register_at_fork(after_in_child=self._take_no_more_configs)

    def _take_no_more_configs(self) -> None:
        """What a loader's worker reads is data."""
        self._configs_left = 0

    def take(self, event: str, args: tuple[object, ...]) -> None:
        name = getattr(args[0], "co_filename", None) if event == "exec" else args[event != "open"]
        if not isinstance(name, (str, os.PathLike)) or not (path := os.fspath(name)).endswith(_TRACKED):
            return
        is_code = path.endswith(_CODE)
        if not (is_code or self._configs_left) or len(self._seen) >= _ENTRIES_MOST:
            return
        kind, path = _kind(event, args[2] if event == "open" else 0), os.path.abspath(path)
        if site := next((site for site in _SITES if site in path), None):
            before, _, inside = path.rpartition(site)
            kind, path = "package", before + site + inside.partition("/")[0]
            if event in ("open", "os.rename"):
                return
        elif path.startswith(self._skipped):
            return
        if (kind, path) not in self._seen and (is_code or self._has_room(kind, os.path.dirname(path))):
            self._seen.add((kind, path))
            self._append(kind, path)

    def _has_room(self, kind: str, folder: str) -> bool:
        taken = self._configs.get((kind, folder), 0)
        self._configs[kind, folder] = taken + 1
        if taken == _CONFIGS_A_FOLDER_MOST and kind != "written":
            self._append("crowded", folder)
        if taken >= _CONFIGS_A_FOLDER_MOST:
            return False
        self._configs_left -= 1
        return True

    def _append(self, kind: str, path: str) -> None:
        changed_ns = os.stat(path).st_ctime_ns if os.path.exists(path) else 0
        with open(self._list, "ab", buffering=0) as entries:
            entries.write(os.fsencode(f"{kind} {changed_ns} {path}\0"))


def start(folder: str, is_late: bool = False) -> None:
    """`is_late`: the package starts this on its import, since sitecustomize.py has not."""
    take = _Opened(folder).take

    def hook(event: str, args: tuple[object, ...]) -> None:
        if event in _EVENTS:
            try:  # noqa: SIM105  (contextlib is not loaded yet)
                take(event, args)
            except Exception:  # An error here would come out of the script's own open() or import.
                pass

    sys.addaudithook(hook)
    for module in list(sys.modules.values()) if is_late else ():
        try:  # noqa: SIM105
            # A lazy module would load itself if it were asked in the usual way.
            take("loaded", (None, object.__getattribute__(module, "__dict__").get("__file__")))
        except Exception:  # sys.modules may hold any object, and the folder may be out of reach.
            pass
