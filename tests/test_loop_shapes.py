"""The ways in which people write a loop. The clock moves only where a delay is planted, so the figures are exact."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support import loops, planted
from support.planted import Adam, Net, Plant
from support.simulated import Clock, Gpu
from torch import nn
from torch.utils.data import DataLoader

from cofcallbacks import CofMem, CofTimer, cofphase, cofrecord

DELAYS = {"data": 0.02, "forward": 0.03, "backward": 0.05, "optimizer": 0.007, "other": 0.003}
DELAYS |= {"validation": 0.011, "checkpoint": 0.13}


class Rig:
    def __init__(self):
        self.clock = Clock()
        self.plant = Plant(self.clock.sleep, **DELAYS)
        self.net = Net(self.plant)
        self.optimizer = Adam(self.net.parameters(), self.plant)
        self.batch = next(iter(loops.loader(str, 1)))
        self.recording = cofrecord([CofTimer(device=self.clock.device()), CofMem()], folder="cof")

    def loader(self, batches, phase="data"):
        return loops.loader(self.plant, batches, phase)

    def learn(self, batch=None):
        self.net(**batch or self.batch)["loss"].backward()

    def step(self, batch=None):
        self.learn(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.plant("other")

    def evaluate(self, batches, net=None):
        net = (net or self.net).eval()
        with torch.no_grad():
            for batch in batches:
                net(**batch)
        self.net.train()

    def check(self, steps, samples, **calls):
        """Each phase has the delays of so many calls. By default, of all that were planted in it."""
        summary = self.recording.run.summary
        calls = {phase: self.plant.calls[phase] for phase in DELAYS} | calls
        expected = {phase: count if count is None else approx(count * DELAYS[phase]) for phase, count in calls.items()}
        assert {phase: summary["time_s"][phase] for phase in expected} == expected
        assert (summary["steps"], summary["samples"], summary["complete"]) == (steps, samples, True)
        assert summary["wall_s"] == approx(self.clock() - 1000)
        return summary


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr("cofcallbacks.adapters.closing.print_table", lambda recording: None)
    return Rig()


@pytest.mark.trainer
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("kind", loops.KINDS)
def test_each_phase_gets_its_delays_and_the_weights_do_not_change(rig, kind, accumulate):
    with rig.recording:
        net = loops.train(kind, rig.plant, steps=12, accumulate=accumulate, every=4, epochs=2)
    summary = rig.check(steps=12, samples=48 * accumulate)
    assert (summary["framework"], summary["tokens"]) == (kind, 6 * 48 * accumulate)
    assert summary["step_s"]["p50"] == approx(0.1 * accumulate + 0.01)
    assert rig.recording.run.table("steps")["micro_batches"].tolist() == [accumulate] * 12
    assert [summary["settings"][name] for name in ("model", "optimizer", "batch_size")] == ["Net", "Adam", 4]
    assert [summary["memory"][f"{part}_bytes"] for part in ("parameters", "gradients")] == [1088, 1088]
    bare = loops.train(kind, Plant(), steps=12, accumulate=accumulate, every=4, epochs=2)
    assert all(map(torch.equal, net.parameters(), bare.parameters()))


def test_a_loop_like_nanogpts_has_no_loader_and_evaluates_before_its_first_step(rig):
    with rig.recording:
        for step in range(12):
            if step % 5 == 0:
                rig.evaluate([rig.batch] * 3)
                torch.save(loops.Saved(rig.plant), "state.pt") if step else None
            rig.learn()
            rig.step()
    summary = rig.check(steps=12, samples=None, data=None)
    assert 'cofphase("data")' in summary["unmeasured"]["time_s.data"]
    assert "count(samples=...)" in summary["unmeasured"]["samples"]
    assert rig.recording.run.table("steps")["micro_batches"].tolist() == [2] * 12


@pytest.mark.parametrize("counts_ahead", [True, False])
def test_without_a_loader_the_script_names_the_loading_and_counts_for_itself(rig, counts_ahead):
    with rig.recording as recording:
        for step in range(1, 9):
            with cofphase("data"):
                rig.plant("data")
            recording.count(samples=step, tokens=torch.tensor(10)) if counts_ahead else None
            rig.step()
            recording.count(samples=step, tokens=torch.tensor(10)) if not counts_ahead else None
            recording.log(loss=torch.tensor(1 / step, requires_grad=True), epoch=2)
    summary = rig.check(steps=8, samples=36)
    steps = recording.run.table("steps")
    assert (steps["samples"].tolist(), steps["data_s"].tolist()) == (list(range(1, 9)), approx([0.02] * 8))
    assert (summary["tokens"], summary["metrics"]) == (80, {"loss": 0.125, "epoch": 2})


def test_the_next_batch_is_fetched_between_forward_and_backward(rig):
    with rig.recording:
        batches = iter(rig.loader(9))
        batch = next(batches)
        for _ in range(8):
            loss = rig.net(**batch)["loss"]
            batch = next(batches)
            loss.backward()
            rig.optimizer.step()
    rig.check(steps=8, samples=32)


def test_a_prefetcher_stays_one_batch_ahead(rig):
    with rig.recording:
        for _ in range(2):
            for batch, _ in itertools.pairwise(itertools.chain(rig.loader(5), [None])):
                rig.step(batch)
    rig.check(steps=10, samples=40)
    assert rig.recording.run.table("steps")["samples"].tolist() == [4] * 10


def test_all_micro_batches_are_fetched_first(rig):
    with rig.recording:
        batches = iter(rig.loader(11))
        while group := list(itertools.islice(batches, 3)):
            for batch in group:
                rig.learn(batch)
            rig.optimizer.step()
    rig.check(steps=4, samples=44)


def test_two_loaders_feed_each_step(rig):
    with rig.recording:
        for first, second in zip(rig.loader(6), rig.loader(6), strict=False):
            (rig.net(**first)["loss"] + rig.net(**second)["loss"]).backward()
            rig.optimizer.step()
    rig.check(steps=6, samples=48)


@pytest.mark.parametrize("persists", [False, True])
def test_a_longer_second_loader_begins_anew_with_each_epoch(rig, persists):
    options = {"num_workers": 1, "persistent_workers": True} if persists else {}
    labelled, unlabelled = DataLoader(torch.ones(6, 1), 2), DataLoader(torch.ones(40, 1), 5, **options)
    net = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with rig.recording:
        for _ in range(3):
            others = iter(unlabelled)
            for batch in labelled:
                net(torch.cat([batch, next(others)])).sum().backward()
                optimizer.step()
    assert rig.recording.run.table("steps")["samples"].tolist() == [7] * 9


def test_two_prefetchers_are_made_anew_while_the_last_ones_are_alive(rig):
    def prefetcher(loader):
        batches = iter(loader)
        return itertools.chain([next(batches)], batches)

    labelled, unlabelled = DataLoader(torch.ones(6, 1), 2), DataLoader(torch.ones(40, 1), 5)
    net = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with rig.recording:
        for _ in range(3):
            first, second = prefetcher(labelled), prefetcher(unlabelled)
            for batch in first:
                net(torch.cat([batch, next(second)])).sum().backward()
                optimizer.step()
    # The very first batch, fetched before the other loader began, cannot be told from a look at the data.
    assert rig.recording.run.table("steps")["samples"].tolist() == [5] + [7] * 8


def test_a_loop_without_a_loader_takes_no_batch_of_its_validations(rig):
    with rig.recording:
        held_out = iter(rig.loader(20, "validation"))
        for step in range(1, 10):
            rig.step()
            for batch in itertools.islice(held_out, 0 if step % 3 else 3):
                rig.evaluate([batch])
    assert rig.recording.run.table("steps")["samples"][4:].isna().all()
    assert rig.recording.run.summary["time_s"]["validation"] == approx(18 * 0.011)


def test_each_step_scores_several_batches_and_trains_on_one(rig):
    with rig.recording:
        batches = iter(rig.loader(12))
        for _ in range(4):
            for batch in itertools.islice(batches, 3):
                with torch.no_grad():
                    rig.net(**batch)
            rig.step(batch)
    steps = rig.recording.run.table("steps")
    assert (steps["samples"].tolist(), steps["data_s"][1:].tolist()) == ([4] * 4, approx([3 * 0.02] * 3))


def test_a_sampler_that_refuses_to_tell_its_length(rig):
    class Endless(list):
        def __len__(self):
            raise RuntimeError("it has none")

    with rig.recording:
        for batch in DataLoader(planted.samples(12), 4, sampler=Endless(range(12))):
            rig.step(batch)
    assert rig.recording.run.summary["samples"] == 12


def test_the_loop_validates_after_it_has_fetched_the_training_batch(rig):
    held_out = rig.loader(3, "validation")
    with rig.recording:
        for index, batch in enumerate(rig.loader(12)):
            if index % 3 == 2:
                rig.evaluate(held_out if index < 6 else rig.loader(3, "validation"))
            rig.step(batch)
    rig.check(steps=12, samples=48)


@pytest.mark.parametrize("way", ["break", "train mode", "with gradients", "the training loader", "mid-step"])
def test_a_careless_validation_is_one_still(rig, way):
    training, held_out = rig.loader(4), rig.loader(3, "validation")
    with rig.recording:
        for _ in range(3):
            for index, batch in enumerate(training):
                rig.learn(batch)
                if way == "mid-step" and index == 2:
                    rig.evaluate(held_out)
                rig.optimizer.step() if index % 2 else None
            rig.net.train(way == "train mode")
            with torch.set_grad_enabled(way == "with gradients"):
                batches = {"break": itertools.islice(held_out, 2), "the training loader": training, "mid-step": ()}
                for batch in batches.get(way, held_out):
                    rig.net(**batch)
            rig.net.train()
            rig.plant("other")
    summary = rig.recording.run.summary
    steps_s = {"data": 12 * 0.02, "forward": 12 * 0.03, "backward": 12 * 0.05, "optimizer": 6 * 0.007, "other": 0.009}
    assert {phase: summary["time_s"][phase] for phase in steps_s} == approx(steps_s)
    assert summary["time_s"]["validation"] == approx(rig.clock() - 1000 - sum(steps_s.values()))
    assert (summary["steps"], summary["samples"]) == (6, 48)


@pytest.mark.parametrize("fetches_with_gradients", [False, True])
@pytest.mark.parametrize("when", ["before each epoch", "within each epoch", "after a fetch"])
def test_the_training_loader_is_evaluated_on_and_then_trained_on(rig, when, fetches_with_gradients):
    loader = rig.loader(4)

    def evaluate():
        with torch.set_grad_enabled(fetches_with_gradients):
            for batch in itertools.islice(loader, 2):
                rig.evaluate([batch])

    with rig.recording:
        for _ in range(3):
            evaluate() if when == "before each epoch" else None
            for index, batch in enumerate(loader):
                evaluate() if when == "after a fetch" and index == 2 else None
                rig.step(batch)
                evaluate() if when == "within each epoch" and index == 1 else None
    summary = rig.recording.run.summary
    times_s = [summary["time_s"][phase] for phase in ("data", "forward", "validation")]
    assert times_s == approx([12 * 0.02, 12 * 0.03, rig.plant.calls["validation"] * 0.031])
    assert (summary["steps"], summary["samples"]) == (12, 48)


def test_the_validation_set_is_trained_on_at_the_end(rig):
    first, second = rig.loader(3), rig.loader(3)
    with rig.recording:
        for batch in first:
            rig.step(batch)
        rig.evaluate(second)
        for batch in second:
            rig.step(batch)
    summary = rig.recording.run.summary
    # Nothing shows that the first fetch is not a validation's, until it is over.
    assert [summary["time_s"][phase] for phase in ("data", "validation")] == approx([5 * 0.02, 3 * 0.031 + 0.02])
    assert summary["samples"] == 24


@pytest.mark.parametrize("fetches_with_gradients", [False, True])
def test_the_loss_is_estimated_on_the_one_iterator_before_the_first_step(rig, fetches_with_gradients):
    with rig.recording:
        batches = iter(rig.loader(9))
        with torch.set_grad_enabled(fetches_with_gradients):
            for batch in itertools.islice(batches, 3):
                rig.evaluate([batch])
        for batch in batches:
            rig.step(batch)
    summary = rig.recording.run.summary
    # Nothing shows that the fourth fetch is not the validation's, until it is over.
    assert summary["time_s"]["data"] == approx((6 - fetches_with_gradients) * 0.02)
    assert summary["samples"] == 24


@pytest.mark.parametrize("way", ["a new loader", "the same loader", "a kept iterator"])
def test_the_batch_at_which_an_epoch_is_broken_off_is_no_sample(rig, way):
    loader = rig.loader(6)
    with rig.recording:
        for _ in range(3):
            batches = iter(rig.loader(6) if way == "a new loader" else loader)
            for index, batch in enumerate(batches):
                if index == 4:
                    break
                rig.step(batch)
            batches = batches if way == "a kept iterator" else None
    assert rig.recording.run.table("steps")["samples"].tolist() == [4] * 12


@pytest.mark.parametrize("way", ["continue", "break", "backward follows"])
def test_a_validation_after_a_forward_pass_without_its_backward(rig, way):
    training, held_out = rig.loader(4), rig.loader(3, "validation")
    with rig.recording:
        for _ in range(3):
            for index, batch in enumerate(training):
                loss = rig.net(**batch)["loss"]
                if index == 3 and way == "continue":
                    continue
                if index == 3 and way == "break":
                    break
                rig.evaluate(held_out) if index == 3 else None
                loss.backward()
                rig.optimizer.step()
            rig.evaluate(held_out) if way != "backward follows" else None
    summary, steps = rig.recording.run.summary, 12 if way == "backward follows" else 9
    # As under a trainer, a batch whose loss is skipped is one of the next step's. No step follows the last.
    assert (summary["steps"], summary["samples"]) == (steps, 48 if way == "backward follows" else 44)
    assert summary["time_s"]["validation"] == approx(18 * 0.011)


def test_a_loader_that_is_in_no_variable_is_read_by_its_batch_size(rig):
    rows, net = [(torch.ones(8), 0)] * 12, nn.Linear(8, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with rig.recording:
        for images, _ in DataLoader(rows, 4, collate_fn=lambda rows: tuple(zip(*rows, strict=True))):
            net(torch.stack(images)).sum().backward()
            optimizer.step()
    summary = rig.recording.run.summary
    assert (summary["samples"], summary["settings"]["batch_size"], summary["settings"]["num_workers"]) == (12, 4, 0)


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_teacher_is_part_of_forward_and_an_ema_copy_validates(rig, has_loader):
    teacher = Net(lambda phase: rig.plant("forward")).eval()
    with rig.recording:
        average = torch.optim.swa_utils.AveragedModel(Net(None))
        average.module.plant = rig.plant
        for step, batch in enumerate(rig.loader(9) if has_loader else [rig.batch] * 9, 1):
            with torch.no_grad():
                teacher(**batch)
            rig.step(batch)
            average.update_parameters(rig.net)
            if step % 3 == 0:
                rig.evaluate(rig.loader(2, "validation") if has_loader else [rig.batch] * 2, average)
    rig.check(steps=9, samples=36 if has_loader else None, forward=18, **{} if has_loader else {"data": None})


def test_a_model_that_was_trained_and_validated_goes_on_as_a_teacher(rig):
    student, loader = Net(None), rig.loader(5)
    second = Adam(student.parameters(), None)
    with rig.recording:
        for batch in loader:
            rig.step(batch)
        rig.evaluate(rig.loader(2, "validation"))
        for batch in loader:
            rig.evaluate([batch])
            student(**batch)["loss"].backward()
            second.step()
    summary = rig.recording.run.summary
    # Its first call as a teacher passes for a validation, with that batch's wait.
    assert (summary["samples"], summary["time_s"]["data"]) == (40, approx(9 * 0.02))


def test_a_model_that_is_trained_in_eval_mode_does_not_validate(rig):
    rig.net.eval().plant = lambda phase: rig.plant(phase.replace("validation", "forward"))
    with rig.recording:
        for batch in rig.loader(6):
            rig.step(batch)
    assert rig.check(steps=6, samples=24, validation=0)["settings"]["model"] == "Net"


@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("between", ["a forward pass", "nothing"])
def test_two_optimizers_make_one_step_of_each_batch(rig, has_loader, between):
    critic = Net(rig.plant)
    second, unrelated = Adam(critic.parameters(), rig.plant), Adam(Net(None).parameters(), None)
    with rig.recording:
        for batch in rig.loader(7) if has_loader else [rig.batch] * 7:
            critic(**batch)["loss"].backward()
            rig.learn(batch)
            second.step()
            if between != "nothing":
                rig.learn(batch)
            rig.optimizer.step()
    summary = rig.check(steps=7, samples=28 if has_loader else None, **{} if has_loader else {"data": None})
    assert rig.recording.run.table("steps")["optimizer_s"].tolist() == approx([0.014] * 7)
    assert (summary["memory"]["parameters_bytes"], unrelated.state) == (2 * 1088, {})


def test_a_critic_is_updated_at_every_batch_and_its_generator_at_every_third(rig):
    generator = Net(rig.plant)
    second = Adam(generator.parameters(), rig.plant)
    with rig.recording:
        for index, batch in enumerate(rig.loader(9), 1):
            (rig.net(**batch)["loss"] + generator(**batch)["loss"]).backward()
            rig.optimizer.step()
            if index % 3 == 0:
                generator(**batch)["loss"].backward()
                second.step()
    rig.check(steps=9, samples=36)


def test_without_a_loader_an_actor_is_updated_at_every_second_step(rig):
    actor = Net(rig.plant)
    second = Adam(actor.parameters(), rig.plant)
    with rig.recording:
        for index in range(10):
            rig.step()
            if index % 2:
                (actor(**rig.batch)["loss"] + rig.net(**rig.batch)["loss"]).backward()
                second.step()
    rig.check(steps=10, samples=None, data=None)
    assert rig.recording.run.table("steps")["step_s"].tolist() == approx([0.09, 0.09 + 0.167] * 5)


@pytest.mark.parametrize("moves", [False, True])
def test_skipped_batches_do_not_lend_their_counts_to_later_steps(rig, moves):
    rows = planted.samples(45)
    sampler = [range(sum(range(size)), sum(range(size + 1))) for size in range(2, 10)]
    with rig.recording:
        for index, batch in enumerate(DataLoader(rows, batch_sampler=[list(each) for each in sampler]), 1):
            if index not in (1, 2, 5):
                rig.step({name: tensor.clone() for name, tensor in batch.items()} if moves else batch)
    assert rig.recording.run.table("steps")["samples"].tolist() == [4, 5, 7, 8, 9]


def test_a_batch_that_is_only_looked_at_or_tested_on_is_no_sample(rig):
    held_out = rig.loader(9, "validation")
    with rig.recording:
        next(kept := iter(DataLoader(torch.ones(9, 1), 7)))
        for index, batch in enumerate(rig.loader(12), 1):
            rig.step(batch)
            if index % 4 == 0:
                with torch.no_grad():
                    rig.net(**next(iter(held_out)))
            next(kept) if index == 6 else None
    summary = rig.recording.run.summary
    assert (summary["samples"], summary["time_s"]["validation"]) == (48, approx(3 * (0.011 + 0.03)))


def test_batches_that_come_again_unseen_make_the_counts_null(rig):
    with rig.recording:
        for first, second in zip(rig.loader(8), itertools.cycle(rig.loader(2)), strict=False):
            (rig.net(**first)["loss"] + rig.net(**second)["loss"]).backward()
            rig.optimizer.step()
    assert rig.recording.run.table("steps")["samples"].fillna(-1).tolist() == [8, 8] + [-1] * 6


def test_several_updates_on_each_batch_have_no_rate_and_a_true_wait(rig):
    rig.plant.delays["data"] = 0.2
    with rig.recording:
        for batch in rig.loader(20):
            rig.step(batch), rig.step(batch)
    summary = rig.recording.run.summary
    assert (summary["steps"], summary["samples_per_s"]) == (40, None)
    assert "waits 97.1 ms for data, 52%" in summary["findings"][0]["evidence"]


@pytest.mark.parametrize("acts", ["without gradients", "with gradients", "in eval mode"])
def test_an_environments_step_is_other(rig, acts):
    one = {name: tensor[:1] for name, tensor in rig.batch.items()}
    rig.net.plant = lambda phase: rig.plant(phase.replace("validation", "forward"))
    with rig.recording:
        for _ in range(6):
            for _ in range(3):
                with torch.set_grad_enabled(acts == "with gradients"):
                    rig.net.train(acts != "in eval mode")(**one)
                rig.plant("other")
            rig.net.train()
            rig.step()
    rig.check(steps=6, samples=None, data=None)


def test_a_count_after_the_update_and_a_validation_is_that_steps(rig):
    with rig.recording as recording:
        for step in range(1, 7):
            for is_last in (False, True):
                rig.learn()
                rig.optimizer.step() if is_last else None
                rig.evaluate(rig.loader(2, "validation")) if is_last and step % 2 else None
                recording.count(samples=step)
    assert recording.run.table("steps")["samples"].tolist() == [2, 4, 6, 8, 10, 12]


def test_the_split_has_the_weights_that_only_the_optimizer_shows(rig):
    image = torch.ones(100, requires_grad=True)
    optimizer = torch.optim.SGD([image], 0.1, momentum=0.9)
    with rig.recording:
        for _ in range(5):
            (image * image).sum().backward()
            optimizer.step()
    memory = rig.recording.run.summary["memory"]
    assert [memory[f"{part}_bytes"] for part in ("parameters", "gradients", "optimizer")] == [400] * 3


def test_a_second_model_joins_late_and_is_freed_before_the_end(rig):
    def train():
        critic = Net(rig.plant)
        second = Adam(critic.parameters(), rig.plant)
        for index, batch in enumerate(rig.loader(25)):
            rig.step(batch)
            if index >= 8:
                critic(**batch)["loss"].backward()
                second.step()

    with rig.recording:
        train()
    assert rig.check(steps=25, samples=100)["memory"]["parameters_bytes"] == 2 * 1088


def test_the_loss_is_estimated_on_the_training_iterator(rig):
    with rig.recording:
        batches = iter(rig.loader(40))
        for index in range(1, 13):
            rig.step(next(batches))
            rig.evaluate(itertools.islice(batches, 3)) if index % 4 == 0 else None
    summary = rig.recording.run.summary
    assert [summary["time_s"][phase] for phase in ("data", "validation")] == approx([0.24, 9 * 0.031])
    assert summary["samples"] == 48


def test_a_count_in_only_some_steps_is_not_added_to_the_loaders(rig):
    with rig.recording as recording:
        for batch in rig.loader(5):
            rig.step(batch), rig.step(batch)
            recording.count(samples=4)
    assert recording.run.table("steps")["samples"].fillna(-1).tolist() == [4, 4] + [-1, 4] * 4


def test_each_fold_has_its_own_model_and_optimizer(rig):
    kept = []
    with rig.recording:
        for _ in range(3):
            kept.append(rig.optimizer)
            rig.net = Net(rig.plant)
            rig.optimizer = Adam(rig.net.parameters(), rig.plant)
            for _ in range(4):
                rig.step()
    rig.check(steps=12, samples=None, data=None)


def test_a_closure_runs_many_times_in_one_step(rig):
    optimizer = torch.optim.LBFGS(rig.net.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        (loss := rig.net(**batch)["loss"]).backward()
        rig.plant("optimizer")
        return loss

    with rig.recording:
        for batch in rig.loader(3):  # noqa: B007
            optimizer.step(closure)
    assert rig.plant.calls["forward"] > 6
    rig.check(steps=3, samples=12)


def test_scaling_and_clipping_are_the_optimizers_and_a_skipped_update_is_a_step(rig, monkeypatch):
    from torch.nn.utils import clip_grad_norm_

    def slowed(function):
        return lambda *args, **kwargs: (rig.plant("optimizer"), function(*args, **kwargs))[1]

    monkeypatch.setattr(torch.linalg, "vector_norm", slowed(torch.linalg.vector_norm))
    scaler = torch.amp.GradScaler("cpu")
    scaler._unscale_grads_ = slowed(scaler._unscale_grads_)
    with rig.recording:
        for index, batch in enumerate(rig.loader(6)):
            scaler.scale(rig.net(**batch)["loss"] * (torch.inf if index == 2 else 1)).backward()
            scaler.unscale_(rig.optimizer)
            rig.plant("other")
            clip_grad_norm_(rig.net.parameters(), 1.0)
            scaler.step(rig.optimizer)
            scaler.update()
            rig.optimizer.zero_grad()
    assert int(next(iter(rig.optimizer.state.values()))["step"]) == 5
    rig.check(steps=6, samples=24)


def test_gradients_from_autograd_grad_and_updates_inside_backward(rig):
    with rig.recording:
        for batch in rig.loader(3):
            gradients = torch.autograd.grad(rig.net(**batch)["loss"], list(rig.net.parameters()))
            for weights, gradient in zip(rig.net.parameters(), gradients, strict=True):
                weights.grad = gradient
            rig.optimizer.step()
        for weights in rig.net.parameters():
            own = torch.optim.SGD([weights], 0.1)
            weights.register_post_accumulate_grad_hook(lambda weights, own=own: own.step())
        for batch in rig.loader(4):
            rig.learn(batch)
    rig.check(steps=7, samples=28)


def test_what_comes_before_and_after_the_loop_is_in_no_step(rig):
    training = rig.loader(5)
    with rig.recording:
        rig.optimizer.step()  # As libraries do, to have its state made.
        list(training)
        rig.net(**next(iter(training)))
        rig.clock.sleep(3)
        before_s = rig.clock() - 1000
        for batch in itertools.islice(training, 4):
            rig.step(batch)
        rig.clock.sleep(7)
    run = rig.recording.run
    assert run.table("steps")["step_s"].tolist() == approx([0.11] * 3 + [0.107])
    assert (run.summary["time_s"]["startup"], run.summary["samples"]) == (approx(before_s), 16)
    assert run.summary["time_s"]["other"] == approx(7.012)


def test_an_error_in_the_update_is_caught_and_the_steps_go_on(rig):
    rig.plant.actions["optimizer"] = lambda call: 1 / (call - 3)
    with rig.recording:
        for batch in rig.loader(6):
            try:
                rig.step(batch)
            except ZeroDivisionError:
                continue
    assert [rig.recording.run.summary[key] for key in ("steps", "samples", "status")] == [5, 24, "completed"]


def test_an_attack_in_the_validation_is_no_training(rig):
    with rig.recording:
        for _ in range(2):
            for batch in rig.loader(3):
                rig.step(batch)
            rig.net.eval()
            for batch in rig.loader(2, "validation"):
                with torch.no_grad():
                    rig.net(**batch)
                rig.learn(batch)
            rig.net.train()
    summary = rig.recording.run.summary
    assert (summary["steps"], summary["samples"], summary["time_s"]["backward"]) == (6, 24, approx(0.3))


def test_an_attack_in_a_second_pass_through_the_validation_set_is_no_training(rig):
    training, held_out = rig.loader(3), rig.loader(2, "validation")
    with rig.recording:
        for _ in range(3):
            for batch in training:
                rig.step(batch)
            rig.evaluate(held_out)
            rig.net.eval()
            for batch in held_out:
                rig.learn(batch)
            rig.net.train()
    summary = rig.recording.run.summary
    assert (summary["samples"], summary["time_s"]["backward"]) == (36, approx(9 * 0.05))


def test_a_busy_gpu_is_never_waited_for(rig):
    gpu = Gpu()
    actions = {phase: lambda call: gpu.launch(0.05, 0.001) for phase in ("forward", "backward", "validation")}
    with cofrecord([CofTimer(device=gpu.device()), CofMem()], folder="cof") as recording:
        loops.train("torch", Plant(gpu.clock.sleep, actions, data=0.02), steps=20, every=10)
        assert gpu.waits == 0
    run = recording.run
    assert run.table("steps")["data_s"][1:].max() == 0
    assert run.table("steps")["host_data_s"].tolist() == approx([0.02] * 20)
    times_s = [run.summary["time_s"][phase] for phase in ("forward", "backward", "validation")]
    assert times_s == approx([1.0, 1.0, 0.4], abs=0.002)


CALLS = "fetch held_out restart forward evaluate backward update save rollout named".split()  # noqa: SIM905


@given(st.lists(st.sampled_from(CALLS), max_size=40), st.booleans())
def test_any_order_of_calls_gives_every_second_one_owner(calls, on_gpu):
    gpu, net = Gpu(), nn.Linear(1, 1)
    optimizer, data = torch.optim.SGD(net.parameters(), 0.1), torch.ones(60, 1)
    loaders = [torch.utils.data.DataLoader(data, 2) for _ in range(2)]
    batches, frozen, entries = list(map(iter, loaders)), copy.deepcopy(net).eval(), []
    actions = {
        "fetch": lambda: next(batches[0], None),
        "held_out": lambda: next(batches[1], None),
        "restart": lambda: batches.__setitem__(0, iter(loaders[0])),
        "forward": lambda: net(data),
        "evaluate": torch.no_grad()(lambda: frozen(data)),
        "backward": lambda: net.bias.sum().backward(),
        "update": optimizer.step,
        "save": lambda: torch.save(1, "one.pt"),
        "rollout": cofphase("rollout")(lambda: (net(data), gpu.launch(0.01, 0.01), optimizer.step())),
        "named": cofphase("validation")(lambda: (net(data), gpu.launch(0.01, 0.01))),
    }
    recording = cofrecord([CofTimer(device=gpu.device() if on_gpu else gpu.clock.device())], folder="cof")
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("cofcallbacks.recording.recording.Recording._take", lambda self, entry: entries.append(entry))
        patches.setattr("cofcallbacks.recording.recording.Recording.open", lambda self: None)
        patches.setattr("cofcallbacks.adapters.loop.job.find_the_rest", lambda *args: {})
        with recording:
            for call in calls:
                actions[call]()
                gpu.launch(0.3, 0.3)
    earlier_s = 1000 - min(entry.start_s for entry in entries)
    for clock in ["host_s", "device_s"] if on_gpu else ["host_s"]:
        times_s = [time_s for entry in entries for time_s in getattr(entry, clock).values()]
        assert min(times_s) >= 0
        assert sum(times_s) == approx(gpu.clock() - 1000 + earlier_s, abs=1e-4)
    steps = [entry.step for entry in entries if entry.span is None]
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) <= calls.count("update") + calls.count("rollout")
