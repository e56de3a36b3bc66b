"""Plans runs from cofrun's config files and its shell template."""

import itertools
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cofcallbacks.capture.providers import DEFAULT, parse
from cofcallbacks.errors import InputError, suggest
from cofcallbacks.masking import mask
from cofcallbacks.sweep import axes
from cofcallbacks.sweep.command import as_text
from cofcallbacks.sweep.folder import run_dir
from cofcallbacks.sweep.plan import Plan, RunSpec, configuration_ids, run_id
from cofcallbacks.sweep.source import Problems, read_source
from cofcallbacks.sweep.sources import digest_of_files

_PLACEHOLDER = re.compile(r"(\s*)(?:%(\w+(?:%\w+)*)|&(\w+))\s*")
_HOST = re.compile(r"\w[\w.:@-]*")
_EXPORTED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "COF_RUN_DIR", "COF_PROVIDERS", "COF_OPENED")


def _leaves(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _leaves(item, f"{prefix}{key}.")
        else:
            yield prefix + key, item


def _read_axes(path: Path) -> axes.Axes:
    problems = Problems(path)
    document = read_source(path, problems)
    if not isinstance(document, list) or not all(isinstance(part, dict) for part in document):
        raise InputError(f"{path}: a cofrun config is a list of objects. A grid runs without -T.")
    merged = {name: value for part in document for name, value in _leaves(part)}
    found = axes.read_axes(merged, problems)
    for nodes in found.get("NNODES", [1]):
        if type(nodes) is not int or nodes < 1:
            problems.add("NNODES", f"must be a whole number from 1, not {nodes!r}.")
        elif nodes > 1 and any(len(str(ips).split()) < nodes for ips in found.get("CLUSTER_IPS", [""])):
            problems.add("CLUSTER_IPS", f"must list {nodes} hosts, separated by spaces, since NNODES is {nodes}.")
    for host in (host for ips in found.get("CLUSTER_IPS", []) for host in str(ips).split()):
        if not _HOST.fullmatch(host):
            problems.add("CLUSTER_IPS", f"{host!r} is no host's name or address.")
    problems.raise_any()
    return found


def _read_template(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _check_template(path: Path, lines: list[str], config: Path, names: axes.Axes) -> None:
    problems = Problems(path)
    for number, line in enumerate(lines, 1):
        found = _PLACEHOLDER.fullmatch(line)
        if found and found[2] and found[2].replace("%", ".") not in names:
            known = [name.replace(".", "%") for name in names]
            problems.add(f"line {number}", f"{config} does not set %{found[2]}. {suggest(found[2], known)}")
        elif found and found[3] and found[3] != "NODE_RANK":
            problems.add(f"line {number}", f"&{found[3]} is unknown. Only &NODE_RANK exists.")
    problems.raise_any()


def _script(lines: list[str], configuration: axes.Configuration, node: int, env: dict[str, str]) -> str:
    """Credentials go into `env`, since the script is stored."""

    def fill(line: str) -> str:
        found = _PLACEHOLDER.fullmatch(line)
        if not found:
            return line
        if found[3]:
            return f"{found[1]}_NODE_RANK={node}"
        name, variable = found[2].replace("%", "."), "_" + found[2].replace("%", "_")
        value = configuration[name]
        text = str(value).lower() if isinstance(value, bool) else as_text(value)
        if mask(text, name) == text:
            return f"{found[1]}{variable}={shlex.quote(text)}"
        env[f"COF_SECRET{variable}"] = text
        return f'{found[1]}{variable}="$COF_SECRET{variable}"'

    return "\n".join(map(fill, lines))


def _launch(folder: Path, hosts: list[str], env: dict[str, str]) -> list[str]:
    if len(hosts) <= 1:
        return ["bash", str(folder / "node-0.sh")]
    # Each script names its host. A host file would refuse two names for one machine, and leave the order to mpirun.
    command = ["mpirun", "--oversubscribe", "--bind-to", "none"]
    command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    names = [*(name for name in _EXPORTED if name != "LD_LIBRARY_PATH" or name in os.environ), *env]
    exports = [word for name in names for word in ("-x", name)]
    for node, host in enumerate(hosts):
        script = str(folder / f"node-{node}.sh")
        command += [*([":"] if node else []), "-np", "1", "--host", host, *exports, "bash", script]
    return command


def plan_cofrun(configs: Sequence[Path], template: Path, output: Path, extra_providers: Sequence[str] = ()) -> Plan:
    lines, providers = _read_template(template), parse([*DEFAULT, *extra_providers])
    files = [str(template.absolute())]
    digest = digest_of_files(files)
    axes_by_config = {config: _read_axes(config) for config in configs}
    for config, found in axes_by_config.items():
        _check_template(template, lines, config, found)
    axes.refuse_if_too_many(sum(map(axes.size, axes_by_config.values())))

    runs: dict[str, RunSpec] = {}
    choices = []
    expanded = {config: axes.expand(found) for config, found in axes_by_config.items()}
    ids = iter(configuration_ids(list(itertools.chain(*expanded.values())), digest, *extra_providers))
    for config, configurations in expanded.items():
        names = []
        for parameters in configurations:
            name, nodes = next(ids), parameters.get("NNODES", 1)
            env: dict[str, str] = {}
            scripts = {f"node-{node}.sh": _script(lines, parameters, node, env) for node in range(nodes)}
            hosts = str(parameters.get("CLUSTER_IPS", "")).split()[:nodes]
            command = _launch(run_dir(output.absolute(), run_id(name, 1)), hosts, env)
            runs[name] = RunSpec(name, 1, parameters, command, str(Path.cwd()), providers, files, digest, env)
            runs[name].scripts = scripts
            names.append(name)
        choices.append((config.name, names))
    if any(run.command[0] == "mpirun" for run in runs.values()) and not shutil.which("mpirun"):
        raise InputError("NNODES above 1 needs mpirun, which is not on PATH. Install Open MPI.")
    return Plan(list(runs.values()), choices=choices)
