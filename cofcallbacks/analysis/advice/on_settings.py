"""What we say of settings that cost."""

from enum import unique

from cofcallbacks.analysis.advice.sentences import Sentence


@unique
class Evidence(Sentence):
    ANOMALY = (
        "Anomaly detection is on. It formats {stacks:,.0f} Python stacks a step, which took {stacks_s}, "
        "{share:.0%} of the steps, and it checks every gradient for NaN."
    )
    THREADS = "torch computes with {threads} threads on {cores}."
    THREADS_OF_RANKS = "{ranks} ranks compute with {threads} threads on {cores}."
    WORKERS_TOO = "The loader's workers, {workers} in all, need them too."
    QUOTA = "That is what the cgroup's quota allows."
    THREAD_WAITS = "The training thread waited for a core {share:.0%} of the time."
    LAUNCH_BLOCKING = "CUDA_LAUNCH_BLOCKING is 1, so the host waits for every kernel, and the GPU has no work queued."
    DISTRIBUTED_DEBUG = (
        "TORCH_DISTRIBUTED_DEBUG is DETAIL, so the ranks compare notes before every collective. "
        "Backward takes {backward_s}, after a forward pass of {forward_s}."
    )
    NONE_UNUSED = (
        "After every forward pass DDP copies the outputs and searches for unused parameters. That takes {search_s}, "
        "{share:.0%} of a step, and it found none in the steps that it sampled."
    )
    EMULATED_ON_CPU = (
        "The passes run in {dtype}, in which this CPU multiplies matrices {slowdown:.0f} times slower than in float32. "
        "They take {share:.0%} of the training."
    )
    EMULATED_ON_GPU = "The passes run in bfloat16, which this GPU emulates. They take {share:.0%} of the training."
    FULL_PRECISION = (
        "The passes run in float32 without TF32, on a GPU that has units for TF32 and bfloat16. "
        "They keep it busy for {share:.0%} of the training."
    )
    PLAIN_OPTIMIZER = (
        "The optimizer is neither fused nor foreach, so it updates one tensor at a time. "
        "That takes {optimizer_s}, {share:.0%} of the training."
    )
    NOT_PINNED = "Batches are not in pinned memory. Copying them to the GPU takes {h2d_s}, {share:.0%} of the training."
    EMPTY_CACHE = (
        "empty_cache() was called {calls:,} times in {steps:,} steps, which took {empty_cache_s}. "
        "Each call waits for the GPU, and the next step has to allocate its memory anew."
    )


@unique
class Remedy(Sentence):
    ANOMALY_OFF = "Once the NaN is found, remove `torch.autograd.set_detect_anomaly(True)` or `with detect_anomaly():`."
    TRAINERS_ANOMALY_OFF = (
        "Once the NaN is found, give the Trainer `detect_anomaly=False`. If it has that already, remove "
        "`torch.autograd.set_detect_anomaly(True)` or `with detect_anomaly():` from the module and its hooks."
    )
    FEWER_THREADS = (
        "Call `torch.set_num_threads({proposed})` just before the training. "
        "OMP_NUM_THREADS={proposed} does the same, unless the script or a library makes that call itself."
    )
    UNSET_LAUNCH_BLOCKING = "Unset it. It only serves to find the kernel that fails."
    UNSET_DISTRIBUTED_DEBUG = "Unset it. It only serves to find a collective that the ranks disagree on."
    NO_SEARCH = "Set {find_unused_parameters:name} to False, unless the model skips some of its parameters at times."
    FLOAT32 = "Train in float32 on this machine: {how}."
    FLOAT16 = "Train in float16 with loss scaling on this GPU: {how}."
    USE_TF32 = "Allow TF32 with {how}, or train in bfloat16. Both round more, so check the loss."
    FUSE = "Give the optimizer `fused=True`, and no `foreach`. The results may differ in their last bits."
    FUSE_BY_NAME = 'Set `optim="adamw_torch_fused"`. The results may differ in their last bits.'
    PIN = "Set {pin_memory:name} to True."
    KEEP_CACHE = (
        "Remove the call from the step. torch reuses its cache, so emptying it gives this process no more room."
    )
