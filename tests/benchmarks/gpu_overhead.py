"""What the callbacks add to a step on a GPU: in µs on a near-empty model, and as a share of GPT-2's step."""

from functools import partial

from benchmarks.overhead import added_s, interleaved, wall_s
from benchmarks.verdict import Verdict
from benchmarks.workloads import BARE, MONITORS, OURS, TOOLS, WITH_ENERGY, Gpt2, timing


def near_empty_model():
    for framework, tools in TOOLS.items():
        names = [name for name in (BARE, OURS, WITH_ENERGY, MONITORS) if name in tools]
        timings = interleaved({name: partial(timing, framework, name, 400) for name in names}, rounds=7)
        print(f"{framework}: a near-empty step takes {1e6 * wall_s(timings[BARE]):.0f} µs")
        for name in names[1:]:
            cost_s, error_s = added_s(timings[name], timings[BARE], wall_s)
            print(f"  {name:34}{1e6 * cost_s:+6.0f} ±{1e6 * error_s:3.0f} µs", flush=True)


def gpt2(verdict):
    model = Gpt2()
    for framework in TOOLS:
        trials = {name: partial(timing, framework, name, 50, lambda: model, 10) for name in (BARE, WITH_ENERGY)}
        timings = interleaved(trials, rounds=6)
        bare_s, (cost_s, error_s) = wall_s(timings[BARE]), added_s(timings[WITH_ENERGY], timings[BARE], wall_s)
        growth_pct, error_pct = 100 * cost_s / bare_s, 100 * error_s / bare_s
        print(
            f"{framework}: GPT-2's step takes {1e3 * bare_s:.1f} ms, and grows by {growth_pct:+.2f} ±{error_pct:.2f} %"
        )
        verdict.check(f"{framework}: that growth less twice its error, %", growth_pct - 2 * error_pct, 0.2)


def main():
    verdict = Verdict()
    gpt2(verdict)
    near_empty_model()
    verdict.exit()


if __name__ == "__main__":
    main()
