"""Labels each module's calls in the profiler's window, and makes the `modules` rows from the trace."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn import DataParallel, Module
from torch.profiler import record_function
from torch.utils.module_tracker import ModuleTracker

from cofcallbacks.errors import give_up
from cofcallbacks.masking import mask
from cofcallbacks.patching import Patches
from cofcallbacks.probes.modules import private
from cofcallbacks.probes.modules.names import named_modules
from cofcallbacks.probes.modules.saved import SavedBytes
from cofcallbacks.probes.torch_private import on_compile, uses_dynamo
from cofcallbacks.recording.probe import Context
from cofcallbacks.schema.modules import ModuleRow
from cofcallbacks.traces.file import Trace
from cofcallbacks.traces.modules import OWN_LABEL, module_times

_COMPILED = (
    "the process uses torch.compile, which would compile again if its modules were watched; "
    "for this table, run once with TORCHDYNAMO_DISABLE=1"
)
_NO_MODEL = "the loop had called no model before the profiled steps"
_REPLICAS = "DataParallel runs copies of the modules, on threads of its own"
_NO_CALL = "no module of the model was called in the profiled steps"
_NO_KERNEL = "the trace holds no kernel of the device"
_THREADS = "several threads built the graph, so its nodes cannot be matched to modules"
_OLD_TORCH = "this torch cannot show what is saved for backward without unpacking it; upgrade it"
_PACKED = "some modules save what has no plain size: sparse, or held by a saved_tensors_hook or a selective checkpoint"


def _label(index: int) -> str:
    """Not the module's name: torch writes a label into the trace's JSON as it is."""
    return f"cof_module_{index}"


class ModuleWatch:
    """A stand-in on the class Module, for one window. A hook on a model would be pickled and copied with it."""

    def __init__(self, context: Context) -> None:
        self._out, self._job = context.out, context.job
        self._patches, self._listening = Patches(), Patches()
        self._thread, self._autograd = threading.get_ident(), ModuleTracker()
        self._stands_by = self._is_on = self._has_rows = False
        self._labels: dict[int, tuple[weakref.ref[Module], str]] = {}
        # By label: the module's path, and its row's name and type.
        self._paths: dict[str, str] = {}
        self._rows: dict[str, tuple[str, str]] = {}
        self._open: list[Hashable] = []
        self._saved: SavedBytes | None = None

    def stand_by(self) -> None:
        """A step ahead: a loop's step may begin within the model's call, which has then looked up its method."""
        if self._stands_by:
            return
        self._stands_by = True
        if not uses_dynamo():
            self._patches.put(Module, private.CALL, self._stand_in(getattr(Module, private.CALL)))
            self._listening.on_undo(on_compile(self._give_way))

    def start(self) -> None:
        model = self._job.model() if self._stands_by or self._job.knows_model_at_once else None
        self.stand_by()
        if model is None or uses_dynamo():
            self._out.lack(ModuleRow.table, _NO_MODEL if model is None else _COMPILED)
            self.stop()
            return
        if any(isinstance(part, DataParallel) and len(part.device_ids) > 1 for part in model.modules()):
            self._out.lack(ModuleRow.table, _REPLICAS)
            return
        for index, (module, path, rolled_up) in enumerate(named_modules(model)):
            label = _label(index)
            self._labels[id(module)] = weakref.ref(module), label
            self._paths[label], self._rows[label] = path, (rolled_up, type(module).__name__)
        if private.shows_saved_tensors():
            self._saved = SavedBytes(model)
        else:
            self._lack("activation_bytes", _OLD_TORCH)
        self._is_on = self._has_rows = True

    def stop(self) -> None:
        self._is_on = False
        self._patches.undo()
        self._listening.undo()

    def end_pass(self) -> None:
        if self._saved:
            self._saved.end_pass()

    def _give_way(self, *details: object) -> None:
        """We stay among dynamo's listeners, as it is just going through them."""
        self._is_on = self._has_rows = False
        self._patches.undo()
        self._out.lack(ModuleRow.table, _COMPILED)

    def _stand_in(self, original: Any) -> Any:
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self._is_on or private.is_traced():
                return original(module, *args, **kwargs)
            known = self._labels.get(id(module))
            if known is None or known[0]() is not module:
                return original(module, *args, **kwargs)
            # What a checkpoint makes again in backward is soon freed.
            if self._saved is None or threading.get_ident() != self._thread or self._autograd.is_bw:
                with record_function(known[1]):
                    return original(module, *args, **kwargs)
            self._open.append(self._rows[known[1]])
            try:
                first_node = private.next_node_number()
                with record_function(known[1]):
                    output = original(module, *args, **kwargs)
                    self._count_saved(first_node, output)
                return output
            finally:
                self._open.pop()

        return call

    def _count_saved(self, first_node: int, output: object) -> None:
        try:
            if self._saved and self._is_on and private.next_node_number() > first_node:
                with record_function(OWN_LABEL):
                    self._saved.add(set(self._open), first_node, output)
        except Exception as error:  # This runs inside the user's forward pass.
            self._saved = None
            self._lack("activation_bytes", mask(give_up("counting activations", error)))

    def _lack(self, column: str, reason: str) -> None:
        self._out.lack(f"{ModuleRow.table}.{column}", reason)

    def write(self, trace: Trace, request: int | None) -> None:
        """Also gives the trace's labels their modules' names."""
        if self._has_rows:
            self._write_rows(trace, request)
        paths = {label: mask(path) for label, path in self._paths.items()}
        for event in trace.events("user_annotation", "gpu_user_annotation"):
            event["name"] = paths.get(event["name"], event["name"])

    def _write_rows(self, trace: Trace, request: int | None) -> None:
        self.end_pass()
        on_device = self._job.tensor_kind != "cpu" or self._job.device.clock != "host"
        times, saved = module_times(trace, self._rows, on_device), self._saved
        if not times.calls:
            self._out.lack(ModuleRow.table, _NO_CALL)
            return
        if times.forward_s is None:
            self._lack("forward_s", _NO_KERNEL)
        if times.backward_s is None:
            self._lack("backward_s", _NO_KERNEL if times.forward_s is None else _THREADS)
        if saved and saved.unknown:
            self._lack("activation_bytes", _PACKED)
        for row, calls in times.calls.items():
            forward_s, backward_s = (None if by is None else by[row] for by in (times.forward_s, times.backward_s))
            saved_bytes = saved.most_bytes[row] if saved and row not in saved.unknown else None
            self._out.add_row(ModuleRow(mask(row[0]), row[1], calls, forward_s, backward_s, saved_bytes, request))
