"""What we say of a job that is stuck, or was."""

from enum import unique

from cofcallbacks.analysis.advice.sentences import Sentence


@unique
class Evidence(Sentence):
    IS_STUCK = "The job has been stuck for {stuck_s}."
    WAS_STUCK = "The job had been stuck for {stuck_s} when it ended. This is how it stood."
    WENT_ON = "The job was stuck for {stuck_s}, and then went on. This is how it stood."
    DIED = "{who:capital} has died. It was last seen in step {step} ({phase})."
    STOPPED = "{who:capital} was stopped by a signal{at}. It was last seen in step {step} ({phase})."
    SILENT = "{who:capital} fell silent{at}, and writes no heartbeat. It was last seen in step {step} ({phase})."
    ENDED = "{who:capital} has ended, after step {step}."
    WENT_AHEAD = "{who:capital} has gone on to step {step}."
    IN_LOADER = "{who:capital} waits for its loader in step {step}{at}."
    WORKER_STANDS = "Its worker, pid {worker}, stands{worker_at}."
    WORKER_STOPPED = "Its worker, pid {worker}, was stopped by a signal{worker_at}."
    WORKERS_IDLE = "None of its workers is loading."
    STANDS = "{who:capital} stands in step {step} ({phase}){at}."
    ON_DEVICE = "{who:capital} waits for its device in step {step} ({phase}){at}."
    ENTERED_ANOTHER = "{who:capital} entered {op} in step {step} ({phase}){at}, and the others did not."
    SKIPPED = "{who:capital} skipped a collective, and went on to {op} in step {step} ({phase}){at}."
    SO_DO = "The same goes for {alike}."
    AND_AGAIN = "That was the longest of {stalls} such times, which cost {lost_s}."
    SAVED_ALONE = "Only {savers} saved a checkpoint after step {saved_step}."
    OTHERS_WAIT = "{others:capital} {wait} in {others_op}, in step {others_step} ({others_phase}){others_at}."
    ALL_WAIT = "{who:capital} {wait} in {op}, in step {step} ({phase}){at}."


@unique
class Remedy(Sentence):
    FIND_THE_KILLER = "Look in that rank's output, and in `dmesg` on {host} for the out-of-memory killer. Then restart."
    CONTINUE = "Let it go on with `kill -CONT {pid}` on {host}."
    LOOK_FROM_OUTSIDE = (
        "Compiled code may hold the GIL, or the record's disk may be full. "
        "On {host}, `py-spy dump --native --pid {pid}` shows where it stands."
    )
    SAME_STEPS = "Give every rank the same number of batches, and have all ranks stop together."
    SAME_COLLECTIVES = (
        "Every rank must make the same collectives in the same order. Move that call out of any branch that "
        "depends on the rank or on its data."
    )
    OR_FEWER_STEPS = (
        "If all ranks are meant to get there, {who} came a step early: give all the same number of batches, "
        "and skip a batch on all or none."
    )
    FIND_THE_EXTRA_CALL = (
        "Every rank must make the same collectives in the same order. Look for an earlier call that only some made."
    )
    SAVE_ON_ALL = "Call `trainer.save_checkpoint` on every rank, since it holds a barrier. Only rank 0 writes the file."
    MEND_LOADING = "Give that read a time-out. With `DataLoader(timeout=...)`, a worker that hangs is an error."
    MEND_THE_LINE = "See what that line waits for, and give it a time-out. The table `hangs` has every thread's stack."
    SEE_THE_STACKS = "The table `hangs` has every thread's stack."
    CHECK_THE_DEVICE = "A kernel does not end. Look in `dmesg` on {host} for the driver's errors."
    CHECK_THE_NETWORK = "No rank differs, so check the network between them. With NCCL, set NCCL_DEBUG=INFO."
    ALLOW_LONGER = "If it may take that long, raise `CofTimer(stuck_after_s=...)` or COF_STUCK_AFTER_S."
