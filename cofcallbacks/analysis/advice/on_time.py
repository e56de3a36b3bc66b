"""What we say of where the time goes."""

from enum import unique

from cofcallbacks.analysis.advice.sentences import Sentence

_STALLS = "{stalls} of {steps} steps lost {lost_s} in %s. Step {step} took {step_s}, against a usual {usual_s}."
_STRAGGLER = "Rank {rank} spends {delay_s} more in %s than the others, who wait for it: {share:.0%%} of a step."
_HELD = "{device} ran at {clock_mhz:.0f} of {most_mhz:.0f} MHz for {held_s}, {share:.0%} of the run, because of "


@unique
class Evidence(Sentence):
    DATA_WAIT = "A step waits {wait_s} for data, {share:.0%} of its {step_s}."
    PHASE_TOOK = "{phase:capital} took {lost_s}, {share:.0%} of the run after start-up."
    PHASE_TOOK_AT_STEPS = (
        "{phase:capital} took {lost_s}, {share:.0%} of the run after start-up, at {times} of {steps} steps."
    )
    VALIDATIONS_PARTS = "Its loader took {loader_s}, the model {model_s}, and the metrics {metrics_s}."
    PEAK_TOO = "It also raises the peak of memory by {rise_bytes}."
    GENERATING_RATE = "It makes {rate:,.0f} tokens a second."
    OTHERS_WAIT = "Rank {rank} does all or most of it, and the other ranks wait for it."
    OTHER_IN_STEPS = "{other_code} took {lost_s}, {share:.0%} of the run after start-up, most of it within steps."
    OTHER_BETWEEN_STEPS = (
        "{other_code} took {lost_s}, {share:.0%} of the run after start-up, most of it {outside_steps}."
    )
    LOADING_IN_OTHER = "The wait for data could not be seen, so the loading lies in other too."

    HOOK_TOOK = "`{owner}` took {lost_s}, {share:.0%} of the run after start-up: {call_s} in each of {calls:,} calls."
    HOT_SPOT = "Code in `{function}` took {lost_s} of {phase}, {share:.0%} of the run after start-up."
    BACKWARD_TOO = "Each of its operators also runs in backward, which took {backward_s}."
    GC_TOOK = "Garbage collection took {lost_s}, {share:.0%} of the run after start-up."
    IN_HOOK = "Most of that is in `{owner}`."
    MOSTLY_GC = "Most of that is garbage collection."
    AT_LINE = "{line_share:.0%} of it is at {place}, in `{function}`."
    AT_LINE_CALLING = "{line_share:.0%} of it is at {place}, where `{function}` calls `{call}`."

    SKIPPED_BATCHES = (
        "The first batch took {lost_s}, {share:.0%} of the run: resuming reads and skips the batches of the "
        "{steps_done:,} steps already done."
    )
    FIRST_BATCH = "The first batch took {lost_s}, {share:.0%} of the run."
    COMPILING = "Compiling took {lost_s}, {share:.0%} of the run."
    SANITY_CHECK = "The sanity check took {lost_s}, {share:.0%} of the run."
    HOOK_AT_START = "Before the steps ran at their pace, `{owner}` took {lost_s}, {share:.0%} of the run."
    OWN_CODE_AT_START = (
        "Before the steps ran at their pace, the script's own code took {lost_s}, {share:.0%} of the run."
    )
    TRAINER_AT_START = "Before the first step, the trainer spent {lost_s} in `{owner}`, {share:.0%} of the run."
    START_TOOK = "Start-up and the first steps took {lost_s}, {share:.0%} of the run."

    STALLS_IN_GC = _STALLS % "garbage collection"
    STALLS_IN_RECOMPILE = _STALLS % "a recompile"
    STALLS_IN_RESTART = _STALLS % "the loader's restart"
    STALLS_IN_PHASE = _STALLS % "the {phase} phase"
    STEP_GREW = "A step grew from {first_s} to {last_s} over the run, most in {phase}."
    STEP_JUMPED = "Near step {step}, a step went from {first_s} to {last_s} and stayed there, most in {phase}."
    DYNAMOS_REASON = "`{function}` was compiled again {recompiles} times. The last reason: `{reason}`."
    HOOKS_PILE_UP = "The model's hooks grew from {first_hooks:,} to {last_hooks:,}. The newest is `{hook}`."
    DENORMALS = (
        "Up to {denormal_share:.0%} of a tensor's numbers are denormal: so near zero that a CPU is slow on them."
    )
    DIVERGED = "The loss has not been finite since step {step}, so the last {steps:,} steps learned nothing."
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
    FIRST_WORKERS = "{num_workers:name} is 0, so batches are made between steps. Raise it to {proposed}."
    MORE_WORKERS = "{num_workers:name} is {workers}, and CPUs are free. Raise it to {proposed}."
    CHEAPER_SAMPLES = (
        "{num_workers:name} is {workers}, and no CPU is free for more. Make each sample cheaper, or prepare the "
        "samples beforehand."
    )
    LESS_WAITING = (
        "The loading mostly waits, as for a disk or the network. Keep a local copy, or read a batch's samples side by "
        "side, with threads in the dataset's `__getitems__`."
    )
    WHOLE_BATCHES = (
        "The time is the DataLoader's own, for each sample. Fetch each batch in one piece: slice the tensors "
        "yourself, or give the dataset a `__getitems__`."
    )
    LIGHTER_HANDOVER = (
        "The workers are mostly idle, so more would not help: the time goes to handing their batches over. Collate "
        "into few tensors, or set {num_workers} to 0."
    )
    USE_WORKERS = "Load in worker processes, or prepare the samples beforehand."
    SHARD_BY_WORKER = (
        "First make sure that the IterableDataset shards itself by worker, or each will repeat its samples."
    )
    LASTING_WORKERS = "Keep workers alive between epochs with {persistent_workers}, or make epochs longer."
    LONGER_EPOCHS = "Make epochs longer, or keep what the dataset builds at the start of each."
    REDUCE_LOGITS = (
        "With `compute_metrics`, the logits of the whole set are kept, and copied at each batch. Reduce them first: "
        "`Trainer(preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))`."
    )
    QUICKER_VALIDATION_LOADER = (
        "Prepare the validation's samples beforehand. If its loader has workers, keep them alive with "
        "{persistent_workers:name}."
    )
    CHEAPER_METRICS = "Compute the metrics on whole tensors, on fewer samples, or less often."
    GENERATE_FASTER = "Generate more sequences at a time, or shorter ones, with `use_cache` on."
    USE_AN_ENGINE = "On a GPU, an engine such as vLLM generates several times faster."
    VALIDATE_LESS = "Validate less often, or on fewer batches."
    VALIDATE_FEWER_EPOCHS = "Validate after fewer epochs, or on fewer batches."
    SHARE_VALIDATION = "Or give every rank an equal share of its batches."
    SAVE_LESS = "Save less often, or in the background with `torch.distributed.checkpoint.async_save`."
    SAVE_FEWER_STEPS = "Save at fewer steps, or in the background with `torch.distributed.checkpoint.async_save`."
    SAMPLE_STACKS = "To see the line, {add_stacks}."
    READ_LINES = "`cof read` shows the costliest lines of each phase."
    CHEAPER_LINE = "Do that less often, once beforehand, or on whole tensors."
    VECTORISE = "That is a loop in Python. Do it for the whole batch in one operator."
    CHEAPER_HOOK = "Do its work less often, make it cheaper, or hand it to a thread."
    NO_COLLECTING = "Remove the call of `gc.collect()`, or make it once an epoch. Python collects by itself."
    LOG_LESS = "Raise {log_every_n_steps} to {proposed}."
    CHEAPER_LOGGER = "Log fewer values, or to a faster place, such as a local disk."
    QUIETER_BAR = "Redraw the progress bar less often, or switch it off with {progress_bar:name}."
    SKIP_NO_DATA = (
        "Use a dataset that can seek, or set `ignore_data_skip=True`. That has a price: the data starts again from its "
        "beginning, so the model sees those samples twice."
    )
    QUICKER_FIRST_BATCH = "Make the dataset cheaper to open, to copy to a worker, and to read its first samples from."
    CACHE_COMPILED = (
        "Keep the compiler's cache between runs with TORCHINDUCTOR_CACHE_DIR, or compile the repeated block and not "
        "the whole model. A short run may be faster without compiling."
    )
    NO_SANITY_CHECK = "Set `num_sanity_val_steps` to 0."
    GIVE_LENGTHS = (
        "Grouping by length reads every sample. Give `LengthGroupedSampler` the `lengths` yourself, or do not group."
    )
    TRIM_START = "Look for the setting that makes the trainer do that."
    CHEAPER_LOADING = "Make that line cheaper, or prepare the samples beforehand."
    MIND_DETERMINISM = "Deterministic algorithms are on, under which operators such as `bincount` can be far slower."
    PREPARE_ONCE = "Do that once, and keep the result on disk for the next run."
    MARK_LOADING = 'Mark the loading as `cofphase("data")`, to tell it from the rest.'

    FREEZE_GC = "Call gc.freeze() once the model and the data are built, or keep fewer objects."
    FEWER_NEW_OBJECTS = "The older objects are frozen already, so make fewer in each step, or raise `gc.set_threshold`."
    KEEP_FEWER_OBJECTS = "The collector walks every object that is kept, so look for a list or a cache that grows."
    FIND_RECOMPILES = "TORCH_LOGS=recompiles says why."
    FIXED_SHAPES = "Pad to a few fixed shapes, or compile with dynamic=True."
    FIXED_VALUES = "Keep what changes out of the compiled code, or pass it as a tensor."
    REMOVE_HOOKS = "Register the hook once, or call `remove()` on its handle after use."
    FLUSH_DENORMALS = (
        "Call `torch.set_flush_denormal(True)` first thing in the script. It rounds those numbers to zero."
    )
    FIND_THE_NAN = (
        "Go back to a checkpoint from before that step. Lower the learning rate or clip the gradients, and check that "
        "step's batch."
    )
    LOOK_FOR_A_CHANGE = "Look for what changed at that step: layers that were unfrozen, other data, or a mode left on."
    FLATTEN = "This model's attention can also take batches packed by DataCollatorWithFlattening."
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
