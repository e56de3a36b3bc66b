"""The real DeepSpeed, on the CPU with gloo. `.ci/deepspeed` installs it and runs these."""

import functools
import importlib.util
import json
from pathlib import Path

import pytest
from pytest import approx
from support import texts, zero
from support.commands import run, torchrun

from cofcallbacks import load_run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed; run .ci/deepspeed"),
]

USUAL = ["lightning-2", "lightning-3", "loop-2", "loop-3", "transformers-2", "transformers-3"]
CASES = {
    1: USUAL,
    2: [
        *("lightning-0-bf16", "lightning-2-bf16", "lightning-3-bf16"),
        *("lightning-2-manual", "lightning-2-offload", "lightning-3-offload"),
        *USUAL,
        *("transformers-0", "transformers-1", "transformers-3-persistent", "transformers-3-ulysses"),
    ],
}
every_case = pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks in CASES for case in CASES[ranks]])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a case's record, and what each rank saw for itself."""

    @functools.cache
    def folder(ranks):
        home = tmp_path_factory.mktemp("deepspeed")
        done = run(*torchrun(ranks), zero.__file__, *CASES[ranks], cwd=home, env={"DS_ACCELERATOR": "cpu"}, status=None)
        return home, done

    def case_of(ranks, case):
        home, done = folder(ranks)
        assert done.returncode == 0, done.stderr
        seen = [json.loads(Path(home, case, f"rank-{rank}.json").read_text()) for rank in range(ranks)]
        return load_run(home / case), seen

    return case_of


def micro_batches(case):
    return 1 if "manual" in case else zero.ACCUMULATED


@every_case
def test_a_step_is_an_update_and_the_update_is_optimizer(trained, ranks, case):
    record, seen = trained(ranks, case)
    steps, each = record.table("steps"), micro_batches(case)
    assert (record.summary["steps"], seen[0]["updates"]) == (zero.STEPS, zero.STEPS)
    assert list(steps["micro_batches"]) == [each] * zero.STEPS * ranks
    # ZeRO calls torch's optimizer once for each group of parameters.
    calls = {"forward": each, "backward": each, "optimizer": seen[0]["calls"]["optimizer"] // zero.STEPS}
    for phase, delay_s in zero.DELAYS_S.items():
        assert list(steps[f"{phase}_s"]) == approx([calls[phase] * delay_s] * len(steps)), phase
    assert list(steps["step_s"]) == approx([sum(calls[phase] * zero.DELAYS_S[phase] for phase in calls)] * len(steps))
    assert record.summary["settings"]["zero_stage"] == int(case.split("-")[1])


@every_case
def test_samples_tokens_and_flops(trained, ranks, case):
    record, _ = trained(ranks, case)
    sharing = ranks if "ulysses" in case else 1
    samples = zero.STEPS * micro_batches(case) * zero.BATCH * ranks // sharing
    assert (record.summary["samples"], record.summary["tokens"]) == (samples, samples * zero.REAL_TOKENS)
    whole = texts.torchs_flops(texts.llama(), texts.full_batch(zero.BATCH, zero.LENGTH))
    assert texts.recorded_flops(record) == approx(whole * micro_batches(case) / sharing, rel=0.001)


@every_case
def test_the_memory_split_is_the_zero_papers(trained, ranks, case):
    record, seen = trained(ranks, case)
    memory, stage = record.summary["memory"], int(case.split("-")[1])
    weights, width = sum(each.numel() for each in texts.llama().parameters()), 2 if "bf16" in case else 4
    # By default, stage 3 keeps parameters as small as these whole, beside their shards.
    assert memory["parameters_bytes"] == weights * width * ((stage < 3 or "persistent" in case) + (stage == 3) / ranks)
    if "offload" in case:
        for name in ("gradients_bytes", "optimizer_bytes"):
            assert (memory[name], "offloads" in record.summary["unmeasured"][f"memory.{name}"]) == (None, True)
        return
    share = weights / (ranks if stage else 1)
    # Stages 1 and 2 keep the whole gradient of a parameter that lies across the border of the rank's part.
    assert 1 <= memory["gradients_bytes"] / (share * width) <= (1.1 if stage in (1, 2) else 1)
    # Adam's two moments, and the master weights. Stages 0 and 3 update fp32 weights in place.
    copies = 2 if stage in (0, 3) and width == 4 else 3
    assert memory["optimizer_bytes"] == approx(share * 4 * copies, rel=0.001)
    state = {name: memory[name] for name in ("parameters_bytes", "optimizer_bytes")}
    assert seen[memory["rank"]]["loop_splits"] == [state] * 3


@every_case
def test_the_weights_are_the_same_and_the_engine_is_left_as_it_was(trained, ranks, case):
    _, seen = trained(ranks, case)
    assert [(rank["identical"], rank["patched"]) for rank in seen] == [(True, [])] * ranks
