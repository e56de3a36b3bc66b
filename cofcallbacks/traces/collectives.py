"""One vocabulary for collectives, which each back end and each tool spell differently."""

import re

_OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv", "broadcast", "barrier")
_OPS_LAST = ("reduce", "gather", "scatter", "send", "recv")

_DTYPES = {
    "float32": (4, "float"),
    "float64": (8, "double"),
    "float16": (2, "half"),
    "bfloat16": (2,),
    "int64": (8, "long", "long int"),
    "int32": (4, "int"),
    "int16": (2, "short", "short int"),
    "int8": (1, "char", "signed char"),
    "uint8": (1, "byte", "unsigned char"),
    "bool": (1,),
    "complex64": (8, "complexfloat", "complex<float>"),
    "complex128": (16, "complexdouble", "complex<double>"),
    "float8_e4m3fn": (1,),
    "float8_e5m2": (1,),
}
_BY_SPELLING = {
    str(spelling): (name, int(facts[0])) for name, facts in _DTYPES.items() for spelling in (name, *facts[1:])
}


def op_name(spelling: str) -> str:
    """`gloo:all_reduce`, `allreduce` and `ncclKernel_AllReduce_RING_LL` are all `all_reduce`."""
    letters = re.sub(r"[^a-z]", "", spelling.partition("(")[0].lower())
    if "barrier" in letters:  # NCCL's is `all_reduce_barrier`.
        return "barrier"
    return next((op for op in (*_OPS, *_OPS_LAST) if op.replace("_", "") in letters), spelling.rpartition(":")[2])


def payload(dtype_spelling: str | None, elements: int | None) -> tuple[str | None, int | None]:
    """The dtype's name in torch, and the bytes that the elements take."""
    name, size_bytes = _BY_SPELLING.get((dtype_spelling or "").lower().removeprefix("c10::"), (dtype_spelling, None))
    return name, None if size_bytes is None or elements is None else size_bytes * elements


def bus_share(op: str, ranks: int | None) -> float | None:
    """What crosses a link for each byte of a rank's input, as nccl-tests reckons bus bandwidth."""
    if not ranks or op == "barrier":
        return None
    others = (ranks - 1) / ranks
    return {"all_reduce": 2 * others, "all_gather": ranks - 1.0, "reduce_scatter": others, "all_to_all": others}.get(
        op, 1.0
    )
