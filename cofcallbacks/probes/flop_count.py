"""Counts a step's FLOPs as its operators run, with torch's formulas.

torch's own FlopCounterMode cannot be left in a user's training: it raises inside the model where a formula fails, it
hooks every module, and it takes an operator that it does not know for free. The private parts of torch that counting
needs are all here, and tests/test_flops.py fails when one moves.
"""

import contextlib
import functools
import importlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame, trace_rules
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils.flop_counter import flop_registry

from cofcallbacks.errors import describe
from cofcallbacks.patching import Patches

_FUSED_ATTENTION = re.compile(r"aten\._scaled_dot_product_(flash|efficient|cudnn|fused)_attention")
# torch's formulas for these read the sequences' lengths from the device.
_VARIABLE_LENGTH = re.compile(r"aten\._(flash|efficient)_attention_")
_MULTIPLIES = re.compile(r"attention|attn|rnn|lstm|gru|gemm|matmul|linear(?!\dd)|conv(?!ert)|(\b|_)[a-z]*mm(\b|_)")
_FLEX = "FlexAttention skips blocks by a mask that may change with each batch"
_CONTROL_FLOW = "the operators inside torch.cond, while_loop, scan and the like cannot be seen"
_MODES_TAKE_ANY_OPERATOR = hasattr(TorchDispatchMode, "supports_higher_order_operators")


def _attention_flops(query: Any, key: Any, value: Any, *_: Any) -> int:
    """By the query's heads, which grouped-query attention has more of than keys."""
    return int(2 * math.prod(query.shape[:-1]) * key.size(-2) * (query.size(-1) + value.size(-1)))


def _grouped_flops(left: Any, right: Any, *_: Any) -> int:
    """Experts' layers. Where only the right side is flat, each of its columns meets one group's matrix."""
    rows = left.size(-2) * (left.size(0) if left.dim() == right.dim() == 3 else 1)
    return int(2 * rows * left.size(-1) * right.size(-1))


def _is_recomputed() -> bool:
    """Whether gradient checkpointing is running the forward pass again."""
    if torch._C._current_graph_task_id() == -1:
        return False
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name == "recompute_fn" and code.co_filename.endswith("checkpoint.py"):
            return True
        # The reentrant kind, torch's or DeepSpeed's, runs its backward pass from the same function.
        if code.co_name == "backward" and code.co_filename.endswith(("checkpoint.py", "checkpointing.py")):
            return torch.is_grad_enabled()
        frame = frame.f_back
    return False


def why_not_countable() -> str | None:
    if not hasattr(torch.compiler, "set_stance") and any(map(callable, eval_frame.cached_backends.values())):
        return "counting the FLOPs of compiled code needs torch 2.6"
    return None


class FlopCount(TorchDispatchMode):
    """Never raises of its own accord: a count that cannot be right gets a `failure`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.forward = self.backward = 0
        # The part of both that grows with the square of a sequence's length.
        self.attention = 0
        self.failure: str | None = None
        self.paused = False
        self._undo: contextlib.ExitStack | None = None

    def start(self) -> None:
        if self._undo is not None:
            return
        self._undo = undo = contextlib.ExitStack()
        patches = Patches()
        undo.callback(patches.undo)
        trace_rules.get_torch_obj_rule_map()  # Dynamo lists torch's functions once, and must not list our stand-in.
        patches.replace(torch, "compile", self._compile, torch.compile)
        if hasattr(torch.compiler, "set_stance"):
            # Compiled code that meets a dispatch mode is otherwise marked as never to be compiled.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            flex = importlib.import_module("torch.nn.attention.flex_attention")
            if operator := getattr(flex, "flex_attention_hop", None):
                patches.replace(flex, "flex_attention_hop", self._flex_attention, operator)
                if hasattr(flex, "_warn_once"):  # It would tell the user to compile what they have compiled.
                    patches.replace(flex, "_warn_once", lambda *args, **kwargs: None)
        undo.enter_context(self)

    def stop(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    def _compile(self, compile_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Control flow compiles itself at each call. Uncompiled, it fails or drops the gradients of its closures."""
        compiled = compile_(*args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not (args and caller.startswith("torch._higher_order_ops")):
            return compiled
        self.failure = _CONTROL_FLOW
        if not _MODES_TAKE_ANY_OPERATOR:  # The backward pass would still meet ours.
            for operator in torch._ops._higher_order_ops.values():
                _let_through(operator)
        return self._aside()(compiled)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Lets compiling work. The count cannot just stop, as a checkpoint must run again as it ran the first time."""
        with contextlib.ExitStack() as back:
            if _get_current_dispatch_mode() is self:
                self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
                back.callback(self.__enter__)
            else:
                back.enter_context(_disable_current_modes())
            if hasattr(torch.compiler, "set_stance"):
                back.enter_context(torch.compiler.set_stance("default"))
            yield

    def _flex_attention(self, operator: Callable[..., Any], query: Any, *args: Any) -> Any:
        """Still fused. Uncompiled, it would hold every score at once, and a long sequence would run out of memory."""
        self.failure = _FLEX
        if not query.is_cpu:
            with _disable_current_modes(), torch.compiler.set_stance("default"), contextlib.suppress(Exception):
                return torch.compile(_call, fullgraph=True, dynamic=False)(operator, query, *args)
        return operator(query, *args)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as the operators on this rank's shards.
        result = func(*args, **kwargs)
        # DTensor works out its shapes on fake tensors.
        if not (self.paused or self.failure or isinstance(result, FakeTensor) or FakeTensor in types):
            try:
                self._add(func, args, kwargs, result)
            except Exception as error:
                self.failure = f"the formula for {func} failed with {describe(error)}"
        return result

    def _add(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        operator = getattr(func, "overloadpacket", func)
        name = str(operator)
        is_attention = bool(_FUSED_ATTENTION.match(name))
        if isinstance(func, torch._ops.HigherOrderOperator):
            self.failure = f"the operators inside {func} cannot be seen"
            return
        if is_attention:
            # Twice the forward pass. The kernel also works the scores out again, which the model does not ask for.
            flops = 2 * _attention_flops(*args[1:]) if "backward" in name else _attention_flops(*args)
        elif name in ("aten._grouped_mm", "aten._scaled_grouped_mm"):
            flops = _grouped_flops(*args)
        elif name in ("aten.linear", "aten.matmul"):  # Whole only under inference_mode.
            flops = 2 * result.numel() * args[0].size(-1)
        elif name == "aten.addmm_":  # Fused losses add up the head's gradient in place.
            flops = 2 * result.numel() * args[1].size(-1)
        elif operator in flop_registry and not _VARIABLE_LENGTH.match(name):
            flops = flop_registry[operator](*args, **kwargs, out_val=result)
            # Unfused attention: two of the three lengths in each of its products are the sequence's.
            is_attention = name in ("aten.bmm", "aten.baddbmm") and len({*args[-1].shape[1:], args[-2].size(1)}) < 3
        else:
            if _MULTIPLIES.search(name.partition(".")[2]):
                self.failure = f"torch has no formula for the FLOPs of {name}"
            return
        if _is_recomputed():
            return
        self.attention += flops * is_attention
        if torch._C._current_graph_task_id() == -1:
            self.forward += flops
        else:
            self.backward += flops


@functools.cache
def _let_through(operator: Any) -> None:
    operator.py_impl(FlopCount)(lambda mode, *args, **kwargs: mode.__torch_dispatch__(operator, (), args, kwargs))


def _call(operator: Callable[..., Any], *args: Any) -> Any:
    return operator(*args)
