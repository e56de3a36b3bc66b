"""What we say of where the time goes."""

from enum import unique

from cofcallbacks.analysis.advice.sentences import Sentence

_STALLS = "{stalls} of {steps} steps lost {lost_s} in %s. Step {step} took {step_s}, against a usual {usual_s}."
_STRAGGLER = "Rank {rank} spends {delay_s} more in %s than the others, who wait for it: {share:.0%%} of a step."
_HELD = "{device} ran at {clock_mhz:.0f} of {most_mhz:.0f} MHz for {held_s}, {share:.0%} of the run, because of "


@unique
class Evidence(Sentence):
    DATA_WAIT = "A step waits {wait_s} for data, {share:.0%} of its {step_s}."
    PHASE_TOOK = "{phase:capital} took {lost_s}, {share:.0%} of the run."
    PHASE_TOOK_AT_STEPS = "{phase:capital} took {lost_s}, {share:.0%} of the run, at {times} of {steps} steps."
    OTHERS_WAIT = "Rank {rank} does all or most of it, and the other ranks wait for it."
    OTHER_IN_STEPS = "{other_code} took {lost_s}, {share:.0%} of the run, most of it within steps."
    OTHER_BETWEEN_STEPS = "{other_code} took {lost_s}, {share:.0%} of the run, most of it {outside_steps}."
    LOADING_IN_OTHER = "The wait for data could not be seen, so the loading lies in other too."

    STALLS_IN_GC = _STALLS % "garbage collection"
    STALLS_IN_RECOMPILE = _STALLS % "a recompile"
    STALLS_IN_RESTART = _STALLS % "the loader's restart"
    STALLS_IN_PHASE = _STALLS % "the {phase} phase"
    STEP_GREW = "A step grew from {first_s} to {last_s} over the run, most in {phase}."
    PADDING = "{share:.0%} of the tokens are padding: {padding_tokens:,.0f} of {padded_tokens:,.0f}."

    LATE_IN_PHASE = _STRAGGLER % "{phase}"
    LATE_AT_COLLECTIVES = _STRAGGLER % "backward or {after_backward}"
    COLLECTIVES_ALONE = "Collectives run alone for {share:.0%} of the profiled steps. {overlap:.0%} of them is hidden."

    EMPTY_QUEUE = (
        "The GPU has almost no work queued: {lag_forward_s} after a forward pass of {forward_s}, "
        "and {lag_backward_s} after a backward pass of {backward_s}. "
        "It runs kernels as fast as the host launches them, or the host stops to wait for it in both passes."
    )
    HELD_BY_HEAT = _HELD + "heat."
    HELD_BY_HARDWARE = _HELD + "a hardware slowdown."
    HELD_BY_LIMIT = _HELD + "a lowered power limit."


@unique
class Remedy(Sentence):
    FIRST_WORKERS = "{num_workers:name} is 0, so batches are made between steps. Raise it, to 4 for a start."
    MORE_WORKERS = (
        "{num_workers:name} is {workers}, on {cpus} CPUs. Raise it if CPUs are spare, or prepare the samples "
        "beforehand."
    )
    USE_WORKERS = "Load in worker processes, or prepare the samples beforehand."
    SHARD_BY_WORKER = (
        "First make sure that the IterableDataset shards itself by worker, or each will repeat its samples."
    )
    LASTING_WORKERS = "Keep workers alive between epochs with {persistent_workers}, or make epochs longer."
    VALIDATE_LESS = "Validate less often, or on fewer batches."
    VALIDATE_FEWER_EPOCHS = "Validate after fewer epochs, or on fewer batches."
    SHARE_VALIDATION = "Or give every rank an equal share of its batches."
    SAVE_LESS = "Save less often, or in the background with `torch.distributed.checkpoint.async_save`."
    SAVE_FEWER_STEPS = "Save at fewer steps, or in the background with `torch.distributed.checkpoint.async_save`."
    SPLIT_OTHER = 'Split it to find the slow part: put each in `with cofphase("name"):`.'
    MARK_LOADING = 'Mark the loading as `cofphase("data")`, to tell it from the rest.'

    FREEZE_GC = "Call gc.freeze() once the model and the data are built, or keep fewer objects."
    FIXED_SHAPES = "Pad to a few fixed shapes, or compile with dynamic=True. TORCH_LOGS=recompiles says why."
    LOOK_AT_STEPS = "Look at what {phase} does at those steps. `cof report` shows each one."
    LOOK_FOR_GROWTH = (
        "Look for something that {phase} walks through and that grows, such as a list or a graph that is kept."
    )
    PAD_LESS = "Pad each batch only to its longest sequence, batch sequences of like length, or pack them."

    CHECK_RANKS_DATA = "Check that rank's disk, its share of the CPUs, and whether its samples are larger."
    CHECK_RANKS_OWN_CODE = "Look for logging or other code that runs on that rank alone."
    CHECK_RANKS_PHASE = "Check whether that rank has more to do in {phase}, or its device is throttled or shared."
    CHECK_RANKS_DEVICE = "Check whether that rank gets longer batches, or its device is throttled or shared."
    MORE_PER_EXCHANGE = (
        "Compute more for each exchange, with {accumulating} or a larger batch. NCCL_DEBUG=INFO shows the link."
    )

    FEED_THE_GPU = "Raise {batch_size}, use {compiling}, and remove .item() and other waits from the passes."
    CHECK_COOLING = "Check its cooling."
    CHECK_POWER_SUPPLY = "Check its power supply and its cooling."
    RAISE_POWER_LIMIT = (
        "Its power limit is {limit_w:.0f} W, against a default of {default_w:.0f} W. `nvidia-smi -pl` sets it."
    )
