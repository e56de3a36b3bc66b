"""What we say of memory."""

from enum import unique

from cofcallbacks.analysis.advice.sentences import Sentence

_LEAK = (
    "%s memory grows by {step_mib:.3g} MiB a step. At that rate the {limit_bytes} last {steps_left:,.0f} more steps."
)


@unique
class Evidence(Sentence):
    HOST_LEAK = _LEAK % "Host"
    DEVICE_LEAK = _LEAK % "Device"
    NEARLY_FULL = "The peak of {peak_bytes} is {share:.0%} of the {limit_bytes} there are."
    GPU_NEARLY_FULL = "The peak of {peak_bytes} on GPU {gpu} is {share:.0%} of the {limit_bytes} there are."
    RETRIES = "The allocator ran out and emptied its cache {retries} times, waiting for the device each time."
    UNUSED_RESERVE = "{unused_bytes} of the {reserved_bytes} reserved were unused even at the peak."

    FULLEST_GPU = "GPU {gpu} peaked at {peak_bytes} of its {limit_bytes}, the fullest."
    RAN_OUT_IN_PHASE = "It ran out in {phase}."
    FRAGMENTED = "{unused_bytes} were reserved but unused, so memory may be fragmented."
    ACTIVATIONS_MOST = "Activations take the most ({activations_bytes})."
    BATCH_TOO_LARGE = "The model's own state leaves {room_bytes}, so the batch is too large."
    OPTIMIZER_TOO_LARGE = "The optimizer's state does not fit beside the model."
    WEIGHTS_MOST = "Parameters and gradients take the most ({weights_bytes}), so a smaller batch gains little."


@unique
class Remedy(Sentence):
    KEEP_LESS = "Look for a list, cache or metric that keeps something from every step. Keep loss.item(), not the loss."
    SPREAD_OVER_GPUS = (
        "GPU {emptiest_gpu} peaked at {emptiest_peak_bytes} of its {emptiest_limit_bytes}, so spread the load: give "
        "GPU {gpu} less with `max_memory` beside a `device_map`, or start a process for each GPU in place of "
        "DataParallel."
    )
    SMALLER_BATCHES = "Lower {batch_size} and {accumulate_more} to match, or switch on activation checkpointing."
    DEFRAGMENT = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to fewer distinct shapes."
    DEFRAGMENT_FIRST = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If that is not enough:"
    SMALLER_EVALUATION = "Lower that loader's batch size, and keep no outputs on the device."
    GENERATE_LESS = "Generate fewer sequences at a time, or shorter ones."
    MEASURE_MEMORY = "{add_memory:capital} to see what fills the memory."
    LIGHTER_OPTIMIZER = "Use {light_optimizer}, or shard it with {sharding}."
    LIGHTER_WEIGHTS = "Keep the weights in bf16, train fewer of them (LoRA), or shard them with {sharding}."
