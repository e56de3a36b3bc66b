"""The functions that mark a loop's phases, by the module whose import makes them reachable.

A public function is replaced only under its alias, never where it is defined: one that a script has imported before
must still pickle. The private function beneath it serves those scripts. tests/test_loop_private.py checks each name.
"""

from typing import Literal

from cofcallbacks.adapters.deepspeed import ENGINE_MODULE

# The methods of LoopAdapter that hear of them. `batches` is a loader whose `__iter__` is a generator around torch's.
Event = Literal[
    "iterate", "fetch", "batches", "call", "backward", "clip", "update", "scaled_update", "checkpoint", "generate",
    "engine_backward", "engine_update",
]  # fmt: skip

_FABRIC: dict[str, dict[str, Event]] = {
    "wrappers": {"_FabricDataLoader.__iter__": "batches"},
    "fabric": {"Fabric.save": "checkpoint"},
}

TARGETS: dict[str, dict[str, Event]] = {
    "torch": {"save": "checkpoint"},
    "torch.serialization": {"_save": "checkpoint"},
    "torch.autograd": {"_engine_run_backward": "backward"},
    "torch.utils.data.dataloader": {"DataLoader.__iter__": "iterate", "_BaseDataLoaderIter.__next__": "fetch"},
    "torch.nn.utils": {"clip_grad_norm_": "clip", "clip_grad_value_": "clip"},
    "torch.nn.utils.clip_grad": {"_get_total_norm": "clip", "_clip_grads_with_norm_": "clip"},
    "torch.amp.grad_scaler": {"GradScaler.unscale_": "clip", "GradScaler.step": "scaled_update"},
    "torch.distributed.checkpoint": {"save": "checkpoint", "async_save": "checkpoint"},
    "torch.distributed.checkpoint.state_dict_saver": {"_save_state_dict": "checkpoint"},
    "safetensors.torch": {"serialize_file": "checkpoint"},
    "transformers.modeling_utils": {"PreTrainedModel.save_pretrained": "checkpoint"},
    "transformers.generation.utils": {"GenerationMixin.generate": "generate"},
    "accelerate.data_loader": {"DataLoaderShard.__iter__": "batches", "DataLoaderDispatcher.__iter__": "batches"},
    "accelerate.accelerator": {
        "Accelerator.clip_grad_norm_": "clip",
        "Accelerator.save_state": "checkpoint",
        "Accelerator.save_model": "checkpoint",
    },
    ENGINE_MODULE: {
        "DeepSpeedEngine.backward": "engine_backward",
        "DeepSpeedEngine.step": "engine_update",
        "DeepSpeedEngine.save_checkpoint": "checkpoint",
    },
    **{f"{name}.{part}": _FABRIC[part] for name in ("lightning.fabric", "lightning_fabric") for part in _FABRIC},
}
