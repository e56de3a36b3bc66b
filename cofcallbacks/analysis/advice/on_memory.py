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
    RANKS_SHARE_IT = "That counts the other ranks on its host, with which it is {host_step_bytes} a step."
    ONE_RANK_LEAKS = "Only rank {rank} leaks."
    RANKS_LEAK = "Of the {leaking_ranks} ranks that leak, this is rank {rank}."
    BEGAN_LATE = "That began at about step {from_step}."
    FREED_EACH_EPOCH = (
        "{side:capital} memory grows by {step_mib:.3g} MiB a step within an epoch, by {grown_bytes} or more, and is "
        "freed at its end. That is no leak, but a longer epoch needs more."
    )
    FREED_AT_TIMES = (
        "{side:capital} memory grows by {step_mib:.3g} MiB a step, by {grown_bytes} or more, and is then freed again. "
        "That is no leak."
    )
    HELD_BY = "`{owner}` holds it."
    HELD_IN_PARTS = "`{owner}` holds it, in {parts}."
    HELD_BY_METRIC = "The metric `{owner}` stores all that it is given, in its state {parts}."
    HELD_BY_CYCLE = "`{owner}` is an `itertools.cycle`, which keeps every item of its first pass."
    HELD_BY_GRAPH = "`{owner}` keeps the autograd graph of every batch alive."
    GRAPHS_TOO = "Its tensors also keep their autograd graphs alive."
    GROWS_IN = "It grows in the {grows_in} phase."
    WORKERS_GROW = (
        "The private memory of the loader's workers ({workers}) grew by {grown_bytes} from step {from_step} to step "
        "{to_step}, to {workers_bytes}."
    )
    ENDS_WITH_WORKERS = "It is freed when an epoch's workers end, and grows again in the next."
    COPY_ON_WRITE = (
        "That is copy-on-write: `{owner}` has {items:,} Python objects, about {container_bytes}. A forked worker that "
        "reads one changes its reference count, and so gets its own copy of the page."
    )
    COPIED_OR_KEPT = (
        "Either the dataset keeps what it loads, once in each worker, or it is copy-on-write: a forked worker copies "
        "the page of every Python object that it reads."
    )
    EVALUATION_PEAK = "{phase:capital} set the peak of {peak_bytes}, which is {rise_bytes} above training's."
    GROWS_BY_BATCH = "Memory grows there from batch to batch."
    LOGITS_GATHERED = "With `compute_metrics`, the Trainer gathers the logits of the whole evaluation set."
    NEARLY_FULL = "The peak of {peak_bytes} is {share:.0%} of the {limit_bytes} there are."
    GPU_NEARLY_FULL = "The peak of {peak_bytes} on GPU {gpu} is {share:.0%} of the {limit_bytes} there are."
    RETRIES = "The allocator ran out and emptied its cache {retries} times, waiting for the device each time."
    UNUSED_RESERVE = "{unused_bytes} of the {reserved_bytes} reserved were unused even at the peak."

    RAN_OUT = "The run ran out of memory."
    HAD_GROWN = "{side:capital} memory had grown by {step_mib:.3g} MiB a step, {grown_bytes} in all."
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
    BOUND_CONTAINER = (
        "Keep only the numbers that you need in `{owner}`, or empty it regularly, or limit its length, as "
        "`deque(maxlen=...)` and `lru_cache(maxsize=...)` do."
    )
    REDUCE_AT_ONCE = "Reduce each batch's results at once, and keep only sums or counts in `{owner}`."
    MOVE_TO_HOST = "What must be kept can wait on the host, with `.cpu()`."
    NO_CYCLE = "Use a generator in its place: `while True: yield from loader`. That also shuffles anew for each pass."
    DETACH = "Call `.detach()` on what goes into `{owner}`, or `.item()` on a single number."
    BIN_METRIC = (
        "Use a form of the metric whose state has a fixed size: a curve or its area, such as AUROC or average "
        "precision, has one with `thresholds=200`."
    )
    RESET_METRIC = "Or call its `reset()` more often."
    ONE_ARRAY = "Keep `{owner}` in one numpy array of a fixed-size dtype, a tensor or an Arrow table."
    ONE_ARRAY_OR_KEEP_LESS = (
        "Drop any cache in the dataset, and keep its large lists and dicts in numpy arrays, tensors or Arrow tables."
    )
    NO_MORE_WORKERS = "Until then, each further worker takes more memory."
    PREPROCESS_LOGITS = (
        "Give the Trainer `preprocess_logits_for_metrics`, such as `lambda logits, labels: logits.argmax(-1)`, so "
        "that only what the metric needs is kept."
    )
    BATCHES_ARE_NO_HELP = "The batch size makes no difference to that."
    IF_NOT_ENOUGH = "If that is not enough:"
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
