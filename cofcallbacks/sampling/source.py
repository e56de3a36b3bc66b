"""What a line's own text shows: a compiled function leaves no frame, so only the source can name it."""

import ast
import functools
import linecache
from collections import defaultdict
from typing import NamedTuple

_LINES_MOST = 20_000
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Line(NamedTuple):
    # Of what it calls, outermost first: an imported name in full, as `time.sleep`, and a method as `.item`.
    calls: tuple[str, ...] = ()
    has_matmul: bool = False
    # In a loop over data: not the training loop, and not one over a model's layers.
    is_looped: bool = False


def _imports(tree: ast.AST) -> dict[str, str]:
    names = {"open": "open", "print": "print"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {each.asname: each.name for each in node.names if each.asname}
            names |= {(top := each.name.partition(".")[0]): top for each in node.names if not each.asname}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    return names


def _name(called: ast.expr, imports: dict[str, str]) -> str | None:
    if isinstance(called, ast.Name):
        return imports.get(called.id)
    if not isinstance(called, ast.Attribute):
        return None
    owner = _name(called.value, imports)
    return f"{owner if owner and not owner.startswith('.') else ''}.{called.attr}"


def _is_over_data(loop: ast.AST) -> bool:
    if any(isinstance(node, ast.Attribute) and node.attr in ("backward", "step") for node in ast.walk(loop)):
        return False
    # A loop that calls what it goes through, as `layer(x)` or `layers[i](x)`, is the model itself.
    called = [node.func for node in ast.walk(loop) if isinstance(node, ast.Call)]
    targets = {node.id for node in ast.walk(getattr(loop, "target", ast.Pass())) if isinstance(node, ast.Name)}
    if any(isinstance(each, ast.Subscript) or getattr(each, "id", None) in targets for each in called):
        return False
    sources = [each.iter for each in getattr(loop, "generators", [loop] if isinstance(loop, ast.For) else [])]
    names = (node.id for source in sources for node in ast.walk(source) if isinstance(node, ast.Name))
    return "self" not in names


def _tree(file: str) -> ast.AST:
    """Empty where the source is gone, is huge, or has been edited into something that does not parse."""
    try:
        text = linecache.getlines(file)
        return ast.parse("".join(text if len(text) <= _LINES_MOST else ()))
    except (SyntaxError, ValueError, RecursionError):
        return ast.Pass()


@functools.lru_cache(maxsize=64)
def loop_around(file: str, line: int) -> range:
    """The lines of the outermost loop that holds this one. Empty where there is none."""
    loops = (node for node in ast.walk(_tree(file)) if isinstance(node, ast.For | ast.While))
    spans = (range(loop.lineno, (loop.end_lineno or loop.lineno) + 1) for loop in loops)
    return next((lines for lines in spans if line in lines), range(0))


@functools.lru_cache(maxsize=64)
def lines_of(file: str) -> dict[int, Line]:
    tree = _tree(file)
    imports, calls, matmuls, looped = _imports(tree), defaultdict(list), set(), set()
    pending: list[tuple[ast.AST, bool]] = [(tree, False)]
    for node, in_loop in pending:
        if isinstance(node, _LOOPS):
            in_loop = _is_over_data(node)
        elif isinstance(node, _FUNCTIONS):
            in_loop = False
        if isinstance(node, ast.Call) and (name := _name(node.func, imports)):
            calls[node.func.end_lineno].append(name)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            matmuls.add(node.lineno)
        if in_loop and isinstance(node, ast.stmt | ast.expr):
            looped.add(node.lineno)
        pending += [(child, in_loop) for child in ast.iter_child_nodes(node)]
    numbers = filter(None, {*calls, *matmuls, *looped})
    return {at: Line(tuple(calls.get(at, ())), at in matmuls, at in looped) for at in numbers}
