"""The grid's keys. The JSON Schema that we ship is made from these classes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from cofcallbacks.errors import log, suggest
from cofcallbacks.sweep.source import Problems
from cofcallbacks.sweep.spelling import SpelledFloat, as_number

_AS_NUMBER = BeforeValidator(as_number)
_AS_TYPED = BeforeValidator(lambda value: value.text if isinstance(value, SpelledFloat) else value)

Scalar = Annotated[str | bool | int | float, _AS_TYPED]
Count = Annotated[int, Field(ge=1), _AS_NUMBER]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Metric(_Strict):
    """What the configurations are ranked by."""

    name: str = Field(description="One of ours, such as samples_per_s, or one that the script logs.")
    goal: Literal["maximize", "minimize"] | None = Field(
        default=None, description="Default: minimize, except for speeds."
    )
    target: Annotated[float, _AS_NUMBER] | None = Field(default=None, description="From W&B; ignored.")


class Slurm(_Strict):
    """Each run's resources under --executor slurm, named as sbatch names them."""

    partition: str | None = None
    nodes: Count | None = None
    ntasks_per_node: Count | None = None
    gpus_per_node: int | str | None = None
    cpus_per_task: Count | None = None
    mem: str | None = Field(default=None, description="Such as 32G.")
    time: Count | None = Field(
        default=None, description="Minutes. Default: timeout_s and two minutes, or the partition's."
    )
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gres: str | None = None
    nodelist: str | None = None
    exclude: str | None = None
    exclusive: Annotated[bool, Field(strict=False)] | None = None  # Takes `yes` and `no` too.
    setup: list[str] | None = Field(default=None, description="Shell lines to run first, such as `module load cuda`.")
    additional_parameters: dict[str, Scalar] = Field(default={}, description="Any other options of sbatch.")


class Grid(_Strict):
    """A grid for cof-sweep."""

    json_schema: str | None = Field(default=None, alias="$schema")
    program: str | None = Field(default=None, description="The script, relative to this file.")
    command: list[Scalar] | None = Field(default=None, description="An argument list, with macros such as ${args}.")
    parameters: dict[str, Any] = Field(description='A list or {"values": [...]} is an axis. A scalar is fixed.')
    exclude: list[dict[str, Any]] = Field(
        default=[], description="Drops the configurations that match all of an entry's keys."
    )
    include: list[dict[str, Any]] = Field(default=[], description="Further configurations. Each sets every axis.")
    repeats: Count = 1
    timeout_s: Annotated[float, Field(gt=0), _AS_NUMBER] | None = None
    end_stuck: Annotated[bool, Field(strict=False)] = Field(default=False, description="End a run that is stuck.")
    stuck_after_s: Annotated[float, Field(gt=0), _AS_NUMBER] | None = Field(
        default=None, description="For how long a rank may make no progress before it counts as stuck. Default: 30."
    )
    env: dict[str, Scalar] = {}
    metric: Metric = Metric(name="samples_per_s")
    providers: list[str] | str | None = Field(
        default=None, description="See `cof list`. Default: time, mem and energy."
    )
    slurm: Slurm = Slurm()
    method: str = Field(default="grid", description="From W&B. Only `grid` runs.")
    run_cap: Count | None = Field(default=None, description="From W&B: run only the first so many configurations.")
    name: str | None = Field(default=None, description="From W&B; ignored.")
    description: str | None = Field(default=None, description="From W&B; ignored.")
    project: str | None = Field(default=None, description="From W&B; ignored.")
    entity: str | None = Field(default=None, description="From W&B; ignored.")
    early_terminate: dict[str, Any] | None = Field(
        default=None, description="From W&B; ignored: every run goes to its end."
    )


_MODELS: dict[tuple[Any, ...], type[BaseModel]] = {(): Grid, ("metric",): Metric, ("slurm",): Slurm}
_UNION_BRANCHES = ("str", "bool", "int", "float", "list[str]")


def _explain(error: Any) -> tuple[str, str]:
    location = error["loc"]
    if error["type"] == "extra_forbidden":
        known = [field.alias or name for name, field in _MODELS[location[:-1]].model_fields.items()]
        text = f"unknown key. {suggest(str(location[-1]), known)}"
    elif error["type"] == "missing":
        text = "this key is needed."
    elif location == ("command",):
        text = 'must be a list of arguments, such as ["${interpreter}", "${program}", "${args}"], never a shell line.'
    elif location[-1] in _UNION_BRANCHES:
        location, text = location[:-1], "this kind of value does not fit here. Use text or a number."
    elif error["type"] == "model_type":
        text = "must be an object."
    else:
        text = f"{error['msg'].replace('Input should', 'must')}."
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip("."), text


def validate(document: dict[str, Any], problems: Problems) -> Grid:
    """Keys with a problem fall back to their defaults, so that the checks which follow can report theirs too."""
    if document.get("early_terminate") is not None:
        log.warning("early_terminate is ignored: every run goes to its end. `timeout_s` limits a run's time.")
    try:
        return Grid.model_validate(document)
    except ValidationError as invalid:
        for error in invalid.errors():
            problems.add(*_explain(error))
        bad = {error["loc"][0] for error in invalid.errors()}
        return Grid.model_validate({"parameters": {}, **{k: v for k, v in document.items() if k not in bad}})
