"""Reads a grid's file, JSON or YAML 1.2, and reports all that is wrong with it at once."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from cofcallbacks.errors import InputError
from cofcallbacks.schema import MIB
from cofcallbacks.sweep.spelling import spelled

_FILE_BYTES_MOST = 8 * MIB
# YAML's aliases can make a small file hold billions of values.
_VALUES_MOST = 1_000_000
_PROBLEMS_SHOWN = 30


class Problems:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._found: list[str] = []

    def add(self, place: str, text: str) -> None:
        self._found.append(f"{place}: {text}" if place else text)

    def raise_any(self) -> None:
        found = list(dict.fromkeys(self._found))
        if len(found) == 1:
            raise InputError(f"{self._path}: {found[0]}")
        if found:
            more = ["..."] if len(found) > _PROBLEMS_SHOWN else []
            raise InputError("\n  ".join([f"{self._path} has {len(found)} problems:", *found[:_PROBLEMS_SHOWN], *more]))


class _Object(dict[Any, Any]):
    """A parser keeps only the last of a repeated key, and says nothing."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


class _Constructor(SafeConstructor):
    """Keys, dates and the spelling of numbers stay as typed."""

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        if node in self.recursive_objects:  # The library would make a null of it.
            raise ConstructorError(problem="this value contains itself", problem_mark=node.start_mark)
        return super().construct_object(node, deep)

    def _object(self, node: MappingNode) -> _Object:
        own = Counter(key.value for key, _ in node.value if isinstance(key, ScalarNode))
        self.flatten_mapping(node)
        made = _Object([(str(key.value), self.construct_object(value, deep=True)) for key, value in node.value])
        made.repeated = [key for key, count in own.items() if count > 1]  # Overriding a merged key is no mistake.
        return made

    def _integer(self, node: ScalarNode) -> int | float | str:
        try:
            return spelled(node.value, self.construct_yaml_int(node))
        except ValueError:  # Such as `_`, which the library takes for a number.
            return str(node.value)

    def _float(self, node: ScalarNode) -> int | float | str:
        try:
            return spelled(node.value, self.construct_yaml_float(node))
        except ValueError:
            return str(node.value)


_Constructor.add_constructor("tag:yaml.org,2002:map", _Constructor._object)
_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor._integer)
_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor._float)
for _tag in ("timestamp", "value", "merge"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_yaml_str)
# No command line can carry these.
for _tag in ("binary", "set", "omap", "pairs"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_undefined)


def _load_yaml(data: bytes) -> Any:
    yaml = YAML(typ="safe", pure=True)  # The optional C parser reads YAML 1.1.
    yaml.Constructor = _Constructor
    return yaml.load(data)


def _parse(path: Path) -> Any:
    try:
        if path.stat().st_size > _FILE_BYTES_MOST:
            raise InputError(f"{path} is over 8 MiB, the limit for a grid.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            return _load_yaml(data)
        return json.loads(data, object_pairs_hook=_Object, parse_float=lambda text: spelled(text, float(text)))
    except json.JSONDecodeError as error:
        hint = "JSON has double quotes, no comments and no comma after a last item; YAML needs a .yaml name."
        raise InputError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. {hint}") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{path}, line {line}: {error.problem}.") from None
    except (UnicodeDecodeError, ReaderError):
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except LookupError:
        raise InputError(f"{path} has a value that does not fit its tag, such as !!bool or !!int.") from None
    except (RecursionError, ValueError, AssertionError) as error:  # The library asserts on an unknown %YAML version.
        raise InputError(f"{path} cannot be read: {error}.") from None


def read_source(path: Path, problems: Problems) -> Any:
    document = _parse(path)
    waiting, seen = [("", document)], 0
    while waiting:
        place, value = waiting.pop()
        seen += 1
        if seen + len(waiting) > _VALUES_MOST:
            raise InputError(f"{path} holds over {_VALUES_MOST:,} values, the limit for a grid.")
        if isinstance(value, _Object):
            for key in value.repeated:
                problems.add(f"{place}.{key}".lstrip("."), "this key is repeated. Keep one.")
            waiting += [(f"{place}.{key}".lstrip("."), item) for key, item in value.items()]
        elif isinstance(value, list):
            waiting += [(f"{place}[{index}]", item) for index, item in enumerate(value)]
        elif isinstance(value, str) and ("\0" in value or any("\ud800" <= c <= "\udfff" for c in value)):
            problems.add(place, "a command line cannot carry this text, which has a NUL or half a character.")
    return document
