"""What we say of a job that fails, and goes on from a checkpoint."""

from enum import unique

from cofcallbacks.analysis.advice.sentences import Sentence


@unique
class Evidence(Sentence):
    FAILED_ONCE = "The job failed once in {between_failures_s} of running."
    FAILED_OFTEN = "The job failed {failures} times, once in every {between_failures_s} of running."
    STEPS_REDONE = "That lost {redone_steps:,} steps, or {redone_s}."
    SAVES = "It saves every {every_steps:,} steps, which takes {checkpoint_s} each time."
    NO_SAVES = "No checkpoint was seen."


@unique
class Remedy(Sentence):
    SAVE_EVERY = "Save every {proposed:,} steps, about every {best_every_s}{saving_every}. That loses least in all."
    BEGIN_TO_SAVE = "Save the model, the optimizer and the step now and then, and load them at each start."
