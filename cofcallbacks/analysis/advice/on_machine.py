"""What we say of others on the machine."""

from enum import unique

from cofcallbacks.analysis.advice.sentences import Sentence


@unique
class Evidence(Sentence):
    CPUS_TAKEN = (
        "Other processes kept {other_cpus:.1f} of the job's {cpus} CPUs busy. "
        "The training waited {waited_s} for one, {share:.0%} of its time."
    )
    QUOTA_USED_UP = (
        "The job's cgroup has a quota of {quota_cpus:g} CPUs. Having used it up, it stood still for {waited_s}, "
        "{share:.0%} of the training."
    )
    GPU_SHARED = "Other processes, {processes} at most, computed on the GPU during {share:.0%} of the training."
    GPU_SHARE_TAKEN = "They had {others_share:.0%} of its time then."
    STALLS_THEN = "The slow steps fell in that time."
    SLOWER_THEN = "It grew over the run, and the steps grew with it."


@unique
class Remedy(Sentence):
    OWN_CPUS = "See who they are with `top`. Stop them, or give the job CPUs of its own with Slurm or `taskset`."
    THREADS_LEFT = "Until then call `torch.set_num_threads({free})`, since each operator waits for its last thread."
    MORE_QUOTA = "Raise the container's CPU limit, such as Docker's `--cpus` or Kubernetes' `limits.cpu`."
    OWN_GPU = "See who they are with `nvidia-smi`. Stop them, or choose a free GPU with CUDA_VISIBLE_DEVICES."
