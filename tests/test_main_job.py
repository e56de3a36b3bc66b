"""The main job, from the wheel: each example is trained, swept by its grid, and read as TensorBoard reads it."""

import itertools
import sys
from pathlib import Path

import pytest
from support.commands import run
from support.sweeps import summary
from support.wheel import install

from cofcallbacks import load_run

pytestmark = pytest.mark.slow

MODEL, BLOCK, PEAK_FLOPS = "distilbert/distilgpt2", 64, 1e12
IMAGES = 6400


@pytest.fixture(autouse=True)
def site(tmp_path_factory, monkeypatch):
    return install(tmp_path_factory, monkeypatch)


def batch_sizes(rows, batch_size, steps):
    """An epoch's last batch is short."""
    epoch = [min(batch_size, rows - start) for start in range(0, rows, batch_size)]
    return list(itertools.islice(itertools.cycle(epoch), steps))


def blocks():
    from transformers import AutoTokenizer

    text = Path("README.md").read_text(encoding="utf-8")
    return len(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]) // BLOCK


def check_counts(record, sizes, tokens_per_sample=None):
    steps, figures = record.table("steps"), record.summary
    assert (figures["status"], figures["complete"], figures["steps"]) == ("completed", True, len(sizes))
    assert (steps["samples"].tolist(), figures["samples"]) == (sizes, sum(sizes))
    if tokens_per_sample:
        assert steps["tokens"].tolist() == [size * tokens_per_sample for size in sizes]
    assert figures["tokens"] == (tokens_per_sample and sum(sizes) * tokens_per_sample)


def tensorboard(folder):
    """What `tensorboard --logdir folder` has loaded."""
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

    return EventMultiplexer(size_guidance={"tensors": 0}).AddRunsFromDirectory(str(folder)).Reload()


def curves(board, start=""):
    """The scalars tab: values by step, by tag, of the runs whose name starts so."""
    from tensorboard.util.tensor_util import make_ndarray

    return {
        tag: {event.step: make_ndarray(event.tensor_proto).item() for event in board.Tensors(name, tag)}
        for name, tags in board.PluginRunToTagToContent("scalars").items()
        if name.startswith(start)
        for tag in tags
    }


def check_curves(shown, record, sizes, every):
    """Each point is the mean of its window's steps in the record, and its speed is that of the samples we counted."""
    steps = record.table("steps")
    windows = {end: slice(end - every, end) for end in range(every, len(sizes) + 1, every)}
    for phase in ("step", "data", "forward", "backward", "optimizer"):
        expected_ms = {end: 1000 * steps[f"{phase}_s"][window].mean() for end, window in windows.items()}
        assert shown[f"cof_time/{phase}_ms"] == pytest.approx(expected_ms, rel=1e-3, abs=1e-3)
    speeds = {end: sum(sizes[window]) / steps["step_s"][window].sum() for end, window in windows.items()}
    assert shown["cof_speed/samples_per_s"] == pytest.approx(speeds, rel=1e-3)
    held, most, reserved = (shown[f"cof_memory/{name}_gib"][len(sizes)] * 2**30 for name in ("MA", "MM", "MR"))
    assert record.summary["memory"]["parameters_bytes"] < held <= min(most, reserved)


def hparams(board):
    """The HParams tab: each configuration's parameters, by its id."""
    from tensorboard.plugins.hparams import metadata

    starts = [
        metadata.parse_session_start_info_plugin_data(tags[metadata.SESSION_START_INFO_TAG])
        for tags in board.PluginRunToTagToContent(metadata.PLUGIN_NAME).values()
        if metadata.SESSION_START_INFO_TAG in tags
    ]
    return {start.group_name: {name: value.number_value for name, value in start.hparams.items()} for start in starts}


def swept(site, grid, axes, metric):
    """Each configuration's values on the axes, with its record and its curves."""
    run(site / "bin/cof-sweep", grid, "-o", "out")
    rows, board, found = summary("out"), tensorboard("out"), {}
    speeds = [float(row[metric]) for row in rows]
    assert (speeds, rows[0]["rank"]) == (sorted(speeds, reverse=True), "1")
    for row in rows:
        values, record = tuple(int(row[name]) for name in axes), load_run(f"out/runs/{row['id']}-1")
        assert tuple(hparams(board)[row["id"]][name] for name in axes) == values
        assert float(row[metric]) == pytest.approx(record.summary[metric])
        found[values] = record, curves(board, f"runs/{row['id']}-1")
    return found


def test_the_lightning_example():
    done = run(sys.executable, "examples/train_lightning.py", "--batch_size=96", "--width=8", "--max_steps=70")
    assert "completed" in done.stderr
    record, sizes = load_run("lightning_logs/version_0"), batch_sizes(IMAGES, 96, 70)
    assert sum(sizes) == IMAGES + 3 * 96
    check_counts(record, sizes)
    assert record.summary["memory"]["parameters_bytes"] == 4 * (224 + 1168 + 23050)
    shown = curves(tensorboard("lightning_logs"))
    # Lightning numbers its points from 0.
    from_one = {tag: {step + 1: value for step, value in points.items()} for tag, points in shown.items()}
    check_curves(from_one, record, sizes, every=10)
    assert shown["cof_time/step_ms"].keys() == shown["train_loss"].keys()


def test_the_lightning_examples_grid(site):
    found = swept(site, "examples/grid.json", ("width", "batch_size"), "samples_per_s")
    assert found.keys() == set(itertools.product((8, 32), (16, 64, 128)))
    for (_, batch_size), (record, shown) in found.items():
        check_counts(record, [batch_size] * 40)
        from_one = {tag: {step + 1: value for step, value in points.items()} for tag, points in shown.items()}
        check_curves(from_one, record, [batch_size] * 40, every=10)


def counted_flops(batch_size):
    """torch's count of one forward and backward. It does not see the CPU's fused attention, so that is left off."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")
    ids = torch.ones(batch_size, BLOCK, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    return counter.get_total_flops()


def test_distilgpt2():
    options = ["--text_file=README.md", "--max_steps=4", f"--peak_flops={PEAK_FLOPS}"]
    done = run(sys.executable, "examples/finetune_gpt2.py", *options, "--include_num_input_tokens_seen=true")
    assert "completed" in done.stderr
    record, sizes = load_run("hf_output"), batch_sizes(blocks(), 2, 4)
    check_counts(record, sizes, BLOCK)
    figures = record.summary
    assert figures["memory"]["parameters_bytes"] == 4 * 81_912_576
    shown = curves(tensorboard("hf_output"))
    check_curves(shown, record, sizes, every=2)
    assert shown["train/num_input_tokens_seen"][4] == figures["tokens"] == 512
    assert shown["cof_time/step_ms"].keys() == shown["train/loss"].keys()

    flops = counted_flops(2)
    assert figures["mfu_basis"]["peak_flops"] == PEAK_FLOPS
    assert figures["mfu"] * PEAK_FLOPS * figures["step_s"]["mean"] == pytest.approx(flops, rel=0.05)
    assert shown["cof_speed/mfu"][4] * PEAK_FLOPS * shown["cof_time/step_ms"][4] / 1000 == pytest.approx(
        flops, rel=0.05
    )


def test_distilgpt2s_grid(site):
    found = swept(site, "examples/grid_hf.json", ("per_device_train_batch_size",), "tokens_per_s")
    assert found.keys() == {(1,), (4,)}
    for (batch_size,), (record, shown) in found.items():
        sizes = batch_sizes(blocks(), batch_size, 8)
        check_counts(record, sizes, BLOCK)
        check_curves(shown, record, sizes, every=2)
        speeds = shown["cof_speed/samples_per_s"]
        assert shown["cof_speed/tokens_per_s"] == pytest.approx({step: BLOCK * speeds[step] for step in speeds})
