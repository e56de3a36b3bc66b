"""What only transformers does."""

import gc
import time
import weakref

import pytest
import torch
import transformers
from pytest import approx
from support.commands import SCRIPT, python, run
from support.planted import BATCH, LENGTH, Plant, hf_trainer, samples, train
from support.simulated import Clock

from cofcallbacks import CofMem, CofTimer, load_run

pytestmark = pytest.mark.trainer


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=16, n_positions=LENGTH, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def fails_at(wanted_call, error):
    def action(call):
        if call == wanted_call:
            raise error()

    return action


def test_stand_alone_evaluate_and_predict_include_their_first_batch():
    trainer = hf_trainer([CofTimer(), CofMem()], Plant(validation=0.1), steps=2, batches=2)
    trainer.evaluate()
    trainer.predict(samples(3 * BATCH))
    assert load_run(".", 1).summary["time_s"]["validation"] >= 0.2
    assert load_run(".", 1).summary["metrics"]["eval_loss"] > 0
    assert load_run(".", 2).summary["time_s"]["predict"] >= 0.3
    assert [load_run(".", number).summary["status"] for number in (1, 2)] == ["completed"] * 2


def test_a_dict_of_evaluation_sets_is_one_validation():
    clock = Clock()
    trainer = hf_trainer([], Plant(clock.sleep, validation=0.1), 2, 2, eval_strategy="steps", eval_steps=2)
    trainer.add_callback(CofTimer(device=clock.device()))
    trainer.eval_dataset = {"a": samples(BATCH), "b": samples(2 * BATCH)}
    trainer.train()
    assert load_run(".").table("spans").query("name == 'validation'")["duration_s"].tolist() == approx([0.3])
    assert not {"training_step", "evaluate"} & vars(trainer).keys()


def test_early_stopping():
    stopping = transformers.EarlyStoppingCallback(1)
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    train("transformers", [CofTimer(), stopping], steps=40, validate_every=2, save_every=2, **best)
    summary = load_run(".").summary
    assert (summary["status"], summary["steps"]) == ("completed", 4)


def test_a_subclass_that_calls_backward_itself():
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            loss = model.train()(**inputs)["loss"]
            loss.backward()
            return loss.detach()

    clock = Clock()
    plant = Plant(clock.sleep, forward=0.05, backward=0.07)
    train("transformers", [CofTimer(device=clock.device())], plant, trainer_class=Own)
    time_s = load_run(".").summary["time_s"]
    assert (time_s["forward"], time_s["backward"], time_s["forward_backward"]) == (None, None, approx(0.72))


def test_auto_find_batch_size_leaves_an_oom_segment_and_a_good_one():
    oom = fails_at(2, lambda: RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"))
    train("transformers", [CofTimer(), CofMem()], Plant(actions={"forward": oom}), auto_find_batch_size=True)
    first, second = load_run(".", 1).summary, load_run(".").summary
    assert (first["status"], first["failure"]["step"], first["failure"]["phase"]) == ("oom", 2, "forward")
    assert (second["status"], second["steps"]) == ("completed", 6)
    smaller = second["settings"]["per_device_train_batch_size"]
    assert smaller < BATCH
    assert second["samples"] == 6 * smaller


def test_torch_compile_with_a_full_graph():
    torch._dynamo.reset()
    trainer = hf_trainer([CofTimer(), CofMem()], None, steps=6, batches=6)
    trainer.model.compile(backend="eager", fullgraph=True)
    trainer.train()
    steps = load_run(".").table("steps")
    assert steps.query("compiled == True")["step"].tolist() == [1]
    assert (steps["forward_s"] > 0).all()
    assert (steps["backward_s"] > 0).all()


@pytest.fixture
def no_guard_around_the_epoch(monkeypatch):
    """As before transformers 5.3."""
    monkeypatch.setattr("cofcallbacks.adapters.hf.private.LOOPS", ())


@pytest.mark.parametrize("phase", ["optimizer", "validation"])
def test_an_error_outside_the_passes_is_recorded_at_once(phase):
    if phase == "optimizer" and not hasattr(transformers.Trainer, "_run_epoch"):
        pytest.skip("before 5.3, transformers has no method around the update")
    oom = fails_at(1, lambda: RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"))
    with pytest.raises(RuntimeError):
        train("transformers", [CofTimer()], Plant(actions={phase: oom}), validate_every=1)
    summary = load_run(".").summary
    assert (summary["status"], summary["failure"]["step"], summary["failure"]["phase"]) == ("oom", 1, phase)


@pytest.mark.parametrize("next_call", ["train", "evaluate"])
def test_a_caught_error_is_closed_at_the_next_call(next_call, no_guard_around_the_epoch):
    trainer = hf_trainer([CofTimer()], Plant(actions={"optimizer": fails_at(3, ZeroDivisionError)}), 5, 5)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    time.sleep(1.5)
    getattr(trainer, next_call)()
    first = load_run(".", 1).summary
    assert (first["status"], first["failure"]["step"], first["failure"]["phase"]) == ("failed", 3, "optimizer")
    rows_s = load_run(".", 1).table("steps")["step_s"].sum() + load_run(".", 1).table("spans")["duration_s"].sum()
    assert first["wall_s"] == approx(rows_s, abs=1e-5)
    assert load_run(".", 1).table("spans").iloc[-1]["duration_s"] < 1.5
    assert load_run(".", 2).summary["status"] == "completed"


def test_an_abandoned_run_does_not_keep_the_model_alive(no_guard_around_the_epoch):
    callbacks = [CofTimer(), CofMem()]
    trainer = hf_trainer(callbacks, Plant(actions={"optimizer": fails_at(1, ZeroDivisionError)}), 5, 5)
    model = weakref.ref(trainer.model)
    try:  # noqa: SIM105  (pytest.raises would keep the traceback)
        trainer.train()
    except ZeroDivisionError:
        pass
    del trainer
    gc.collect()
    assert model() is None
    train("transformers", callbacks)
    assert [load_run(".", number).summary["status"] for number in (1, 2)] == ["failed", "completed"]


def test_an_uncaught_error_outside_the_step_is_recorded_at_exit():
    done = run(*SCRIPT, "transformers", "--callbacks", "CofTimer", "--fault", "raise", "other", 3, 0, status=1)
    failure = load_run(".").summary["failure"]
    assert (failure["step"], failure["phase"]) == (3, "other")
    assert failure["error"].startswith("RuntimeError: planted")
    assert done.stderr.count("Traceback") == 1


def test_it_works_with_no_lightning_and_closes_a_caught_error_at_exit():
    python("""
sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
from cofcallbacks import CofMem, CofTimer
from support.planted import Plant, train
try:
    train("transformers", [CofTimer(), CofMem()], Plant(actions={"validation": lambda call: 1 / 0}), validate_every=2)
except ZeroDivisionError:
    pass
""")
    summary = load_run(".").summary
    assert (summary["status"], summary["steps"], summary["failure"]["phase"]) == ("failed", 2, "validation")


def test_peft_counts_only_the_adapters_gradients():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_gpt2(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True))
    train("transformers", [CofTimer(), CofMem()], model=model)
    summary = load_run(".").summary
    assert summary["memory"]["gradients_bytes"] == 4 * (16 * 2 + 2 * 48)
    assert summary["steps"] == 6
    assert summary["time_s"]["backward"] > 0


def test_trls_sft_trainer():
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import tokenizers

    words = tokenizers.models.WordLevel({word: index for index, word in enumerate("pad eos a b c".split(" "))}, "pad")  # noqa: SIM905
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="eos"
    )
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    if "loss_type" in trl.SFTConfig.__dataclass_fields__:
        options["loss_type"] = "nll"
    trl.SFTTrainer(
        model=tiny_gpt2(),
        args=trl.SFTConfig(".", use_cpu=True, bf16=False, save_strategy="no", report_to=[], **options),
        train_dataset=datasets.Dataset.from_list([{"input_ids": [2, 3, 4, 1]}, {"input_ids": [2, 3, 4, 2, 3, 1]}] * 6),
        processing_class=tokenizer,
        callbacks=[CofTimer(), CofMem()],
    ).train()
    summary = load_run(".").summary
    assert (summary["steps"], summary["samples"], summary["tokens"]) == (3, 12, 60)
    assert summary["time_s"]["backward"] > 0
