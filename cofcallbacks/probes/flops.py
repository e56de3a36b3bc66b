"""The numerator and the denominator of MFU, each with its source."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from cofcallbacks.counting.batches import Sizes
from cofcallbacks.counting.formula import Formula
from cofcallbacks.counting.inputs import have_grown_by
from cofcallbacks.devices.peaks import peak_of
from cofcallbacks.probes.flop_frozen import FrozenWatch
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.scalars import Scalars, Window
from cofcallbacks.schema import BACKWARD, DATA, GENERATION, H2D, OPTIMIZER, OTHER, REWARD, SPAN_PHASES, warmup_steps
from cofcallbacks.schema.facts import FlopsFacts

if TYPE_CHECKING:
    from cofcallbacks.probes.flop_count import FlopCount

FlopsPerStep = float | Literal["count"] | None

# Generating and scoring are no part of the model's FLOPs, as recomputing is not.
_NOT_COUNTED = (DATA, H2D, GENERATION, REWARD, *SPAN_PHASES)
_GIVE = "pass CofTimer(flops_per_step=...)"
_GIVE_OR_COUNT = 'pass CofTimer(flops_per_step="count"), or a number'
_WARM_UP_MOST = warmup_steps(10**9)


class FlopsProbe(Probe):
    name = "mfu"
    wake_step: float = 0

    def __init__(self, flops_per_step: FlopsPerStep, peak_flops: float | None) -> None:
        self._flops_per_step = flops_per_step
        self._peak_of_each = peak_flops
        self._peak_flops, self._peak_source = 0.0, ""
        self._formula: Formula | None = None
        self._count: FlopCount | None = None
        self._frozen: FrozenWatch | None = None
        # The counter's totals before each of the first steps, and at the last point for the loggers.
        self._before: list[Sizes] = []
        self._logged = Sizes()
        self._first_step = 0
        self._waits_for_the_model = False

    def start(self) -> None:
        # Before the first batch, which may be counted before the first step wakes this.
        self.context.counter.measures_inputs = self._flops_per_step == "count"

    def wake(self, step: int) -> None:
        if len(self._before) <= _WARM_UP_MOST:
            self._before.append(replace(self.context.counter.sizes))
        if len(self._before) == 1:
            self._first_step = step
            self._begin()
        else:
            self._after_first_step()
        if len(self._before) > 1:
            self._update()
        if self._count is None and self._formula is None:
            self.context.counter.measures_inputs = False
        if len(self._before) <= _WARM_UP_MOST:
            self.wake_step = step + 1
        else:  # Ever more rarely, yet so that no fiftieth of the run goes unseen.
            self.wake_step = step + 1 + (step - self._first_step) // 50 if self._frozen else math.inf

    def _begin(self) -> None:
        job = self.context.job
        if not job.knows_model_at_once and self._flops_per_step is None and not self._waits_for_the_model:
            self._waits_for_the_model = True
            return
        self._waits_for_the_model = False
        if not self._find_peak(job.device.names):
            return
        if self._flops_per_step == "count":
            from cofcallbacks.probes import flop_count  # It loads dynamo.

            if reason := job.why_steps_differ or flop_count.why_not_countable():
                self._lack(f"{reason}; {_GIVE}")
            else:
                self._count, self.watching = flop_count.FlopCount(), True
                self._frozen = FrozenWatch(job.model(), job.device.now_s) if job.knows_model_at_once else None
        elif self._flops_per_step is not None:
            self._settle(Formula("steps", self._flops_per_step, "the user's flops_per_step"))
        elif isinstance(given := job.model_flops(), tuple):
            estimate = Formula(*given)
            share = job.data_ranks / job.ranks  # Ranks that share a batch share its work.
            self.context.counter.counts_packed_pairs = estimate.unpacks
            if isinstance(given, Formula):  # The module's own number is the user's to keep right.
                self._frozen = FrozenWatch(job.model(), self.context.job.device.now_s)
            self._settle(estimate._replace(flops=estimate.flops * share, per_pair=estimate.per_pair * share))
        else:
            self._lack(f"{given or 'the model gives no estimate of its FLOPs'}; {_GIVE_OR_COUNT}")

    def _after_first_step(self) -> None:
        job = self.context.job
        if self._waits_for_the_model:
            self._begin()
        elif self._count is not None:
            self._frozen = self._frozen or FrozenWatch(job.model(), job.device.now_s)
            self._end_count(self._count)

    def _find_peak(self, names: tuple[str, ...]) -> bool:
        if self._peak_of_each:
            peak_flops, sources = self._peak_of_each * len(names), ["the user's peak_flops"]
        else:
            peak_flops, sources = 0.0, []
            for name in names:
                if (known := peak_of(name)) is None:
                    self._lack(f"no peak is known for {name}; pass CofTimer(peak_flops=...)")
                    return False
                peak_flops += known.tflops * 1e12
                sources.append(known.source)
        devices = f", summed over {len(names)} devices" if len(names) > 1 else ""
        self._peak_flops, self._peak_source = peak_flops, "; ".join(dict.fromkeys(sources)) + devices
        return True

    def boundary(self, ended: str, entering: str) -> None:
        count, step = self._count, self.context.at.step
        if count is None:
            return
        # The count is a dispatch mode, so it is on only while the step computes: never in a loader or a validation.
        if step is None or step.complete or entering in _NOT_COUNTED:
            count.stop()
            # In a loop, what began as the first step may have been a validation.
            if step is None and self.context.at.steps_done < self._first_step:
                self._count = type(count)()
        elif entering not in (BACKWARD, OPTIMIZER, OTHER):
            count.start()
        count.paused = entering == OPTIMIZER  # Muon's and Shampoo's products are not the model's.

    def release(self) -> None:
        if self._count is not None:
            self._count.stop()

    def _end_count(self, count: "FlopCount") -> None:
        count.stop()
        self._count, self.watching = None, False
        sizes, total = self.context.counter.sizes.since(self._before[0]), count.forward + count.backward
        source = "torch's FLOP counter"
        if count.failure:
            self._lack(f"{count.failure}; {_GIVE}")
        elif not total:
            self._lack(f"torch's FLOP counter saw no operator that it knows; {_GIVE}")
        elif count.backward > 8 * count.forward:
            self._lack(f"the forward pass ran on other threads, as in DataParallel, and was not counted; {_GIVE}")
        elif not sizes.batches and not self.context.job.knows_model_at_once:
            self._settle(Formula("steps", total, source))  # No loader. The adapter says where steps differ.
        elif not any(sizes.texts + sizes.others):
            self._lack(f"the batches hold no tensor whose size shows that later steps do the same work; {_GIVE}")
        elif sizes.padded_tokens and not any(sizes.others):
            per_token, per_pair = (total - count.attention) / sizes.padded_tokens, count.attention / sizes.pairs
            self._settle(Formula("padded_tokens", per_token, source, per_pair, counted=sizes))
        else:
            per = "samples" if sizes.samples else "micro_batches"
            self._settle(Formula(per, total / _units(sizes, per), source, counted=sizes))

    def _settle(self, formula: Formula) -> None:
        self._formula = formula
        if formula.per != "padded_tokens":
            self._publish(formula.per, formula.flops)

    def _mean(self, formula: Formula, sizes: Sizes) -> tuple[str, float] | str:
        """The unit and its FLOPs in batches of these sizes, or why they are not known."""
        if formula.counted and not _are_alike(formula.counted, sizes, formula.per):
            return f"the later batches' inputs differ in size from those that were counted; {_GIVE}"
        if formula.per != "padded_tokens":
            return formula.per, formula.flops
        if not sizes.padded_tokens:
            return f"the FLOPs are known per token, and the batches had no input_ids; {_GIVE_OR_COUNT}"
        keys = sizes.pairs / sizes.padded_tokens
        if formula.unpacks and sizes.packed_batches:
            packed = sizes if sizes.packed_tokens else self.context.counter.sizes
            if not packed.packed_tokens:
                return f"the lengths of the packed sequences are not known; {_GIVE}"
            keys = packed.packed_pairs / packed.packed_tokens
        if keys > formula.window:
            return f"the sequences are longer than the model's sliding window; {_GIVE}"
        per_token = formula.flops + formula.per_pair * keys
        if self.context.counter.count_tokens:  # The steps have no padded tokens then.
            return "micro_batches", per_token * sizes.padded_tokens / sizes.batches
        return formula.per, per_token

    def _check_frozen(self, last_chance: bool = False) -> None:
        frozen = self._frozen
        if frozen and self._formula and frozen.has_changed(self.context.job.model(), last_chance):
            self._formula = None
            self._lack(f"layers were frozen or unfrozen after the first step, which changed its FLOPs; {_GIVE}")
        if last_chance or self._formula is None:
            self._frozen = None

    def _update(self) -> None:
        """For the summary, which leaves the warm-up out."""
        self._check_frozen()
        if self._formula and self._flops_per_step in (None, "count") and (reason := self.context.job.why_steps_differ):
            self._formula = None
            self._lack(f"{reason}; {_GIVE}")
        if (formula := self._formula) is None:
            return
        warm_up = warmup_steps(max(0, self.context.at.steps_done - self._first_step + 1))
        now = self.context.counter.sizes
        steady = now.since(self._before[min(warm_up, len(self._before) - 1)])
        mean = self._mean(formula, steady if steady.batches else now)
        if isinstance(mean, str):
            self._lack(mean)
        else:
            self._publish(*mean)

    def scalars(self, window: Window) -> Scalars:
        if not window.steps:
            return {}
        self._update()
        if (formula := self._formula) is None:
            return {}
        now = self.context.counter.sizes
        recent, self._logged = now.since(self._logged), replace(now)
        mean = self._mean(formula, recent if recent.batches else now)
        if isinstance(mean, str):
            return {}
        per, flops = mean
        counted = [step for step in window.steps if per == "steps" or getattr(step, per) is not None]
        duration_s = sum(step.duration_s for step in counted)
        if duration_s <= 0 or 2 * len(counted) < len(window.steps):
            return {}
        units = len(counted) if per == "steps" else sum(getattr(step, per) for step in counted)
        return {"cof_speed/mfu": units * flops / duration_s / self._peak_flops}

    def loops_ended(self) -> None:
        # Not later: what a script then does to the model changes no step.
        self._check_frozen(last_chance=True)

    def finish(self, status: str) -> None:
        if self.context.at.steps_done >= self._first_step:
            self._after_first_step()
        self._check_frozen(last_chance=True)
        self._update()

    def _publish(self, per: str, flops: float) -> None:
        assert self._formula is not None
        self.context.out.lack(self.name, None)
        self.context.out.publish(FlopsFacts(per, flops, self._formula.source, self._peak_flops, self._peak_source))

    def _lack(self, reason: str) -> None:
        self.context.out.withdraw(FlopsFacts)
        self.context.out.lack(self.name, reason)


def _units(sizes: Sizes, per: str) -> int:
    return {"samples": sizes.samples, "padded_tokens": sizes.padded_tokens}.get(per, sizes.batches)


def _are_alike(counted: Sizes, later: Sizes, per: str) -> bool:
    """Whether each input grew as the units did. Nothing tells which share of the FLOPs belongs to which input."""
    factor = _units(later, per) / _units(counted, per)
    return have_grown_by(factor, counted.texts, later.texts) and have_grown_by(factor, counted.others, later.others)
