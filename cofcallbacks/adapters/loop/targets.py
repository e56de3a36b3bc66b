"""The functions that mark a loop's phases, by the module whose import makes them reachable.

Only methods and private functions are replaced. A script that imported a public function's stand-in by name would keep
it after the end, and could then not pickle it. tests/test_loop_private.py checks each name.
"""

from typing import Literal

from cofcallbacks.adapters.deepspeed import ENGINE_MODULE

# What `Listener.hear` is told of them. `batches` is a loader whose `__iter__` is a generator around torch's.
Event = Literal[
    "iterate", "fetch", "batches", "call", "backward", "clip", "update", "scaled_update", "checkpoint", "generate",
    "clipping", "scale", "engine_backward", "engine_update", "load", "new_job",
]  # fmt: skip

_FABRIC: dict[str, dict[str, Event]] = {
    "wrappers": {"_FabricDataLoader.__iter__": "batches"},
    "fabric": {"Fabric.save": "checkpoint"},
}

TARGETS: dict[str, dict[str, Event]] = {
    "torch.serialization": {
        **dict.fromkeys(("_open_zipfile_writer_file.__init__", "_open_zipfile_writer_file.__exit__"), "checkpoint"),
        **dict.fromkeys(("_save", "_legacy_save"), "checkpoint"),
        "_open_file_like": "load",
    },
    "torch.autograd": {"_engine_run_backward": "backward"},
    "torch.utils.data.dataloader": {"DataLoader.__iter__": "iterate", "_BaseDataLoaderIter.__next__": "fetch"},
    "torch.nn.utils.clip_grad": {
        "_get_total_norm": "clip",
        "_clip_grads_with_norm_": "clip",
        # The one private call in clipping by value, and before torch 2.6 in clipping by norm.
        "_group_tensors_by_device_and_dtype": "clipping",
    },
    "torch.amp.grad_scaler": {
        "GradScaler.scale": "scale",
        "GradScaler.unscale_": "clip",
        "GradScaler.step": "scaled_update",
    },
    "torch.distributed.checkpoint.state_dict_saver": dict.fromkeys(
        ("_stateful_to_state_dict", "_save_state_dict"), "checkpoint"
    ),
    "torch.distributed.checkpoint.staging": dict.fromkeys(
        ("DefaultStager.stage", "BlockingAsyncStager.stage"), "checkpoint"
    ),
    "hydra.core.hydra_config": {"HydraConfig.set_config": "new_job"},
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
