"""Generation and rewards as phases, the generated tokens, and LoRA's FLOPs, with the real TRL and peft."""

import copy
import inspect
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers
from pytest import approx
from support import texts
from support.planted import Plant, hf_trainer, lightning_trainer
from support.records import Loop
from support.simulated import Clock, Gpu
from torch.utils.data import DataLoader
from transformers.generation.utils import GenerationMixin

from cofcallbacks import CofMem, CofTimer, cofphase, cofrecord, load_run
from cofcallbacks.adapters.generation import follow_generation
from cofcallbacks.adapters.hf import private

pytestmark = pytest.mark.trainer

PROMPT_TOKENS, NEW_MOST = 3, 6
PROMPTS = torch.tensor([[2, 3, 4], [5, texts.EOS, 6]])


def talker():
    torch.manual_seed(0)
    return texts.llama(vocab_size=16, hidden_size=16, eos_token_id=texts.EOS, pad_token_id=texts.PAD, bos_token_id=2)


def slowed(model, plant):
    """Each pass of the model takes time: as `forward` where it is trained, and otherwise as one `token`."""
    model.model.norm.register_forward_hook(lambda *_: plant("forward" if torch.is_grad_enabled() else "token"))
    return model


def online_trainer(callbacks, model, reward, kind="GRPO", steps=4, trainer_options=None, **options):
    trl, datasets = pytest.importorskip("trl", "1.21"), pytest.importorskip("datasets")
    prompts = datasets.Dataset.from_list([{"prompt": "a b c"}, {"prompt": "d e f"}] * 8)
    options = {"num_generations": 2, "max_completion_length": NEW_MOST, "logging_steps": 1, "beta": 0.0} | options
    arguments = texts.arguments(getattr(trl, f"{kind}Config"), max_steps=steps, gradient_checkpointing=False, **options)
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        reward_funcs=reward,
        args=arguments,
        train_dataset=prompts,
        eval_dataset=prompts.select(range(2)),
        processing_class=texts.tokenizer(padding_side="left"),
        callbacks=callbacks,
        **trainer_options or {},
    )


def by_length(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


def logged(trainer, name):
    return [logs[name] for logs in trainer.state.log_history if name in logs]


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_generation_and_reward_are_phases_and_the_counts_are_trls(kind):
    clock = Clock()
    plant = Plant(clock.sleep, token=0.01, reward=0.2, forward=0.03)

    def reward(completion_ids, **_):
        plant("reward")
        return by_length(completion_ids)

    callbacks = [CofTimer(device=clock.device()), CofMem()]
    trainer = online_trainer(callbacks, slowed(talker(), plant), reward, kind, gradient_accumulation_steps=2)
    trainer.train()
    run = load_run(".")
    summary, steps, time_s = run.summary, run.table("steps"), run.summary["time_s"]
    scoring_passes = 8 if kind == "RLOO" else 0  # It takes each micro-batch's old probabilities, without gradients.
    assert time_s["generation"] == approx(0.01 * (plant.calls["token"] - scoring_passes))
    assert (time_s["reward"], time_s["forward"]) == approx((4 * 0.2, 8 * 0.03 + scoring_passes * 0.01))
    assert sum(filter(None, time_s.values())) == approx(summary["wall_s"]) == clock() - 1000
    assert list(steps["generated_tokens"]) == approx([8 * mean for mean in logged(trainer, "completions/mean_length")])
    assert min(steps["generated_tokens"]) < 8 * NEW_MOST
    assert (summary["steps"], summary["samples"], summary["tokens"]) == (4, 32, logged(trainer, "num_tokens")[-1])
    assert summary["mfu"] is None
    assert all(hasattr(trainer, name) for name in (private.TRL_GENERATE, private.TRL_REWARD, private.TRL_COMPLETIONS))
    assert f"self.{private.TRL_VLLM}.generate(" in inspect.getsource(type(trainer))


def test_completions_that_several_steps_train_on_are_generated_once():
    timer = CofTimer(flops_per_step="count", peak_flops=1e12)
    trainer = online_trainer([timer], talker(), by_length, steps=8, steps_per_generation=2, num_iterations=2)
    trainer.train()
    run = load_run(".")
    generated = run.table("steps").set_index("step")["generated_tokens"].dropna()
    assert list(generated.index) == [1, 5]
    assert list(generated) == approx([8 * mean for mean in logged(trainer, "completions/mean_length")])
    assert list(run.table("steps")["samples"]) == [4] * 8
    assert run.summary["tokens"] == 2 * (generated.sum() + 16 * PROMPT_TOKENS)
    assert (run.summary["mfu"], "only some steps generate" in run.summary["unmeasured"]["mfu"]) == (None, True)


def test_an_evaluation_and_a_judge_keep_their_own_generating_and_the_weights_are_the_same():
    clock, judge = Clock(), talker()
    plant = Plant(clock.sleep, token=0.01)
    judge.model.norm.register_forward_hook(lambda *_: clock.sleep(1))

    def judged(completion_ids, **_):
        judge.generate(PROMPTS, max_new_tokens=1)
        return by_length(completion_ids)

    def train(callbacks):
        options = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
        trainer = online_trainer(callbacks, slowed(talker(), plant), judged, steps=2, **options)
        trainer.train()
        return trainer

    generate = GenerationMixin.generate
    trainer = train([CofTimer(device=clock.device())])
    run, time_s = load_run("."), load_run(".").summary["time_s"]
    assert time_s["generation"] == approx(0.01 * sum(logged(trainer, "completions/max_length")))
    assert (time_s["reward"], time_s["validation"] > 1) == (approx(2), True)
    assert run.table("steps")["generated_tokens"].sum() == approx(4 * sum(logged(trainer, "completions/mean_length")))
    assert (run.summary["samples"], GenerationMixin.generate) == (8, generate)
    assert all(map(torch.equal, trainer.model.parameters(), train([]).model.parameters()))


def test_a_reward_model_is_reward():
    clock, config = Clock(), talker().config
    config.num_labels = 1
    scorer = transformers.LlamaForSequenceClassification(config)
    scorer.score.register_forward_hook(lambda *_: clock.sleep(0.5))
    options = {"reward_processing_classes": texts.tokenizer()}
    online_trainer([CofTimer(device=clock.device())], talker(), scorer, steps=2, trainer_options=options).train()
    assert load_run(".").summary["time_s"]["reward"] == approx(1)


def test_vllm_by_a_stand_in():
    clock = Clock()

    def generate(prompts, **_):
        clock.sleep(0.3)
        return prompts, [[4, 5, texts.EOS]] * len(prompts), [[[-1.0]] * 3] * len(prompts), None, None

    trainer = online_trainer([CofTimer(device=clock.device())], talker(), by_length, steps=2)
    vllm = SimpleNamespace(generate=generate, sync_weights=lambda: clock.sleep(0.1), sleep=lambda: None)
    trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, vllm, -1
    trainer.train()
    steps = load_run(".").table("steps")
    assert (list(steps["generation_s"]), list(steps["generated_tokens"])) == (approx([0.4, 0.4]), [12, 12])
    assert vllm.generate is generate


def test_a_rollout_of_the_users_own_is_timed_and_not_counted(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    clock = Clock()

    def rollout(prompts, trainer):
        clock.sleep(0.3)
        return {"prompt_ids": [[2]] * len(prompts), "completion_ids": [[3, 4]] * len(prompts), "logprobs": None}

    timer, options = CofTimer(device=clock.device()), {"rollout_func": rollout}
    online_trainer([timer], talker(), by_length, steps=2, trainer_options=options).train()
    run = load_run(".")
    assert (run.summary["time_s"]["generation"], run.table("steps")["generated_tokens"].count()) == (approx(0.6), 0)
    assert "generated_tokens" in run.summary["unmeasured"]


def test_a_trainer_of_the_users_own_and_a_callback_that_samples():
    clock = Clock()
    model, copies = slowed(talker(), Plant(clock.sleep, token=0.01)), []

    class Sampling(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            model.generate(PROMPTS, min_new_tokens=4, max_new_tokens=4)
            copies.append(pickle.dumps(copy.deepcopy(talker())))
            return super().compute_loss(model, inputs, **kwargs)

    class Show(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            model.generate(PROMPTS, max_new_tokens=1)

    rows, callbacks = texts.as_rows(texts.full_batch(8, 4)), [CofTimer(device=clock.device()), Show()]
    attributes = set(vars(model))
    Sampling(model, texts.arguments(), train_dataset=rows, callbacks=callbacks).train()
    steps = load_run(".").table("steps")
    assert (list(steps["generation_s"]), list(steps["other_s"])) == (approx([0.04] * 2), approx([0.01] * 2))
    assert list(steps["generated_tokens"]) == [8, 8]
    assert b"cofcallbacks" not in copies[0]
    assert "generate" not in vars(model).keys() - attributes


def lightning_module(model, step):
    from lightning.pytorch import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            step(self.model)
            return self.model(**batch).loss

        def validation_step(self, batch):
            step(self.model)

        def configure_optimizers(self):
            return torch.optim.SGD([weights for weights in self.parameters() if weights.requires_grad], 0.1)

    return Module()


def test_a_lightning_module_that_generates():
    clock, batches = Clock(), DataLoader(texts.as_rows(texts.full_batch(8, 4)), 2)
    model = slowed(talker(), Plant(clock.sleep, token=0.01, forward=0.1))
    module = lightning_module(model, lambda model: model.generate(PROMPTS, min_new_tokens=4, max_new_tokens=4))
    trainer = lightning_trainer([CofTimer(device=clock.device())], 2, accumulate_grad_batches=2, limit_val_batches=1)
    trainer.fit(module, batches, batches)
    run = load_run(".")
    assert [run.summary["time_s"][phase] for phase in ("generation", "forward", "validation")] == approx(
        [0.16, 0.4, 0.04]
    )
    assert list(run.table("steps")["generated_tokens"]) == [16, 16]


def in_a_step(generate, loop=None):
    """The row of a step that calls this."""
    loop = loop or Loop(CofTimer())
    follow_generation(loop.recording, loop.recording.patches)
    loop.step(forward=generate)
    return loop.finish().table("steps").iloc[0]


def scripted(*rows):
    """Makes a model say these rows."""
    said = iter(torch.tensor(rows).T)
    return [lambda ids, scores: torch.full_like(scores, -1e9).scatter(1, next(said)[:, None], 0.0)]


def t5():
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    config.decoder_start_token_id = texts.PAD
    return transformers.T5ForConditionalGeneration(config)


def stops_at_7(ids, scores, **_):
    return ids[:, -1] == 7


@pytest.mark.parametrize(
    ("make", "options", "tokens"),
    [
        (talker, {"inputs": PROMPTS}, 2 + 4),
        (talker, {"input_ids": PROMPTS, "return_dict_in_generate": True}, 2 + 4),
        (talker, {"inputs_embeds": torch.ones(2, 3, 16)}, 2 + 4),
        (talker, {"inputs": PROMPTS, "eos_token_id": [texts.EOS, 7]}, 2 + 3),
        (talker, {"inputs": PROMPTS, "pad_token_id": texts.EOS}, 2 + 4),
        (talker, {"inputs": PROMPTS, "generation_config": transformers.GenerationConfig(eos_token_id=8)}, 4 + 4),
        (talker, {"inputs": PROMPTS, "stopping_criteria": [stops_at_7]}, 2 + 3),
        (talker, {"inputs": PROMPTS, "stopping_criteria": [stops_at_7], "pad_token_id": texts.EOS}, None),
        (t5, {"input_ids": PROMPTS}, 2 + 4),
        (t5, {"input_ids": PROMPTS, "decoder_input_ids": torch.tensor([[0, 9], [0, 9]])}, 2 + 4),
        (t5, {"input_ids": PROMPTS, "decoder_input_ids": torch.tensor([[9, 9], [9, 9]])}, 2 + 4),
    ],
)
def test_new_tokens_up_to_the_first_end(make, options, tokens):
    model, script = make(), scripted([5, texts.EOS, 5, 5], [6, texts.PAD, 7, 6])
    row = in_a_step(lambda: model.generate(max_new_tokens=4, logits_processor=script, **options))
    assert row.dropna().get("generated_tokens") == tokens


def test_continuous_batching():
    pytest.importorskip("transformers", "5.27")
    model, outputs = talker(), {}
    config = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=texts.EOS)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=16)
    row = in_a_step(lambda: outputs.update(model.generate_batch(PROMPTS.tolist(), config, sizes)))
    assert row["generated_tokens"] == sum(len(output.generated_tokens) for output in outputs.values()) > 0
    assert "generate_batch" not in vars(GenerationMixin)


def test_a_count_on_a_device_is_read_once_the_step_is_done(monkeypatch):
    from cofcallbacks.recording.generated import add_generated

    gpu, arrived = Gpu(), torch.tensor(0)
    loop = Loop(CofTimer(), device=gpu.device())
    monkeypatch.setattr(loop.recording.job.device, "read_later", lambda count: arrived)

    def generate():
        gpu.launch(5.0)
        add_generated(loop.recording, loop.timeline.entry, torch.empty((), device="meta"))

    loop.step(forward=generate)
    loop.step()
    arrived.fill_(9)
    assert gpu.clock() < 1001
    assert loop.finish().table("steps")["generated_tokens"][0] == 9


def test_another_thread_is_left_alone():
    def elsewhere():
        thread = threading.Thread(target=talker().generate, args=(PROMPTS,), kwargs={"max_new_tokens": 2})
        thread.start()
        thread.join()

    assert "generation_s" not in in_a_step(elsewhere)


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_plain_loop_generates_for_every_second_step_and_for_its_validation(has_loader):
    clock, model = Clock(), talker()
    model.register_forward_pre_hook(lambda *_: clock.sleep(0.01))
    optimizer, prompts = torch.optim.SGD(model.parameters(), 0.1), torch.ones(8, 3, dtype=torch.long)
    options = {"min_new_tokens": 5, "max_new_tokens": 5}
    with cofrecord([CofTimer(device=clock.device())], folder="cof") as recording:
        for prompt in DataLoader(prompts, 2) if has_loader else prompts.split(2):
            text = model.eval().generate(prompt, **options)
            with cofphase("reward"):
                clock.sleep(0.02)
            for _ in range(2):
                model.train()(text, labels=text).loss.backward()
                optimizer.step()
        for prompt in DataLoader(prompts, 4):
            model.eval().generate(prompt, **options)
    summary = recording.run.summary
    times_s = [summary["time_s"][phase] for phase in ("generation", "reward", "forward", "validation")]
    assert (summary["steps"], summary["generated_tokens"], times_s) == (8, 40, approx([0.2, 0.08, 0.08, 0.1]))
    assert summary["generated_tokens_per_s"] == approx(200)


@pytest.mark.parametrize("when", ["within the epoch", "after the epoch"])
def test_a_sample_before_the_training_makes_no_rollouts_of_later_ones(when):
    clock, model = Clock(), talker()
    model.register_forward_pre_hook(lambda *_: clock.sleep(0.01))
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(torch.ones(6, 3, dtype=torch.long), 2)

    def sample():
        model.eval().generate(PROMPTS[:1], min_new_tokens=5, max_new_tokens=5)

    with cofrecord([CofTimer(device=clock.device())], folder="cof") as recording:
        sample()
        for _ in range(3):
            for step, text in enumerate(loader, 1):
                model.train()(text, labels=text).loss.backward()
                optimizer.step()
                sample() if when == "within the epoch" and step == 2 else None
            sample() if when == "after the epoch" else None
    summary = recording.run.summary
    assert [summary["time_s"][phase] for phase in ("startup", "forward", "validation")] == approx([0.05, 0.09, 0.15])
    assert (summary["time_s"].get("generation"), summary["generated_tokens"]) == (None, None)


@pytest.mark.parametrize(("way", "rollouts"), [("a loader of their own", 3), ("beside a loader's batch", 4)])
def test_rollouts_without_a_batch_of_prompts(way, rollouts):
    clock, model = Clock(), talker()
    model.register_forward_pre_hook(lambda *_: clock.sleep(0.01))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with cofrecord([CofTimer(device=clock.device())], folder="cof") as recording:
        others = iter(DataLoader(torch.ones(8, 3, dtype=torch.long), 2)) if way == "beside a loader's batch" else None
        for _ in range(4):
            texts = model.eval().generate(PROMPTS, min_new_tokens=5, max_new_tokens=5)
            for text in [next(others)] if others else DataLoader(texts, 1):
                model.train()(text, labels=text).loss.backward()
                optimizer.step()
    summary = recording.run.summary
    # What comes before the first loader is start-up.
    assert (summary["generated_tokens"], summary["time_s"]["validation"]) == (10 * rollouts, 0)


def test_an_error_is_placed_in_generation():
    loop = Loop(CofTimer())
    follow_generation(loop.recording, loop.recording.patches)
    with pytest.raises(ValueError, match="nonsense") as raised:
        loop.step(forward=lambda: talker().generate(PROMPTS, nonsense=1))
    assert loop.finish(raised.value).summary["failure"]["phase"] == "generation"


def test_a_compiled_step_gets_no_new_graph(monkeypatch):
    def generate(self, inputs, **options):  # transformers' own takes a minute to trace. It breaks the graph, too.
        doubled = torch.cat([inputs, inputs], dim=1)
        return doubled + 1 if doubled.sum() > 0 else doubled

    monkeypatch.setattr(GenerationMixin, "generate", generate)
    model = talker()

    def graphs(run):
        seen = []
        torch.compiler.reset()
        step = torch.compile(
            lambda: model.generate(PROMPTS + 1) * 2, backend=lambda graph, _: seen.append(graph) or graph
        )
        return run(lambda: (step(), step())), [len(graph.graph.nodes) for graph in seen]

    (row, ours), (_, bare) = graphs(in_a_step), graphs(lambda steps: steps())
    assert (row["generated_tokens"], ours) == (12, bare)


def test_a_trainer_with_a_loop_of_its_own_has_steps_and_no_false_phase():
    clock = Clock()

    class OwnLoop(transformers.Trainer):
        def train(self):
            hooks = (self.args, self.state, self.control)
            self.callback_handler.on_train_begin(*hooks)
            for _ in range(3):
                self.accelerator.backward(self.model(PROMPTS)["loss"])
                clock.sleep(1)
                self.state.global_step += 1
                self.callback_handler.on_step_end(*hooks)
            self.callback_handler.on_train_end(*hooks)

    hf_trainer([CofTimer(device=clock.device())], None, 3, 3, trainer_class=OwnLoop).train()
    summary = load_run(".").summary
    assert (summary["steps"], summary["step_s"]["mean"], summary["samples"]) == (3, approx(1), None)
    assert [summary["time_s"][phase] for phase in ("startup", "forward", "backward", "other")] == [0, None, None, 3]
    assert "loop of its own" in summary["unmeasured"]["time_s.forward"]


LORA_BATCH = texts.full_batch(4, 16)


def with_lora(model=None, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model or texts.llama(num_hidden_layers=4), config)


def lora_flops(model, checkpointing=False):
    """Checkpointing takes backward down to the embedding. What it computes a second time is not counted."""
    if checkpointing:
        model.enable_input_require_grads()
    return texts.torchs_flops(model, LORA_BATCH)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("options", [{"target_modules": "all-linear"}, {"layers_to_transform": [2, 3]}], ids=str)
def test_lora_has_an_mfu(options, checkpointing):
    model = with_lora(**options)
    if checkpointing:
        model.enable_input_require_grads()
    arguments = texts.arguments(gradient_checkpointing=checkpointing, num_train_epochs=2)
    timer = CofTimer(peak_flops=1e12)
    transformers.Trainer(model, arguments, train_dataset=texts.as_rows(LORA_BATCH), callbacks=[timer]).train()
    truth = lora_flops(with_lora(**options), checkpointing)
    assert texts.recorded_flops(load_run(".")) == approx(truth, rel=0.001 if checkpointing else 0.03)


def test_the_hook_that_takes_backward_to_the_embedding_keeps_its_name():
    model = texts.llama()
    model.enable_input_require_grads()
    assert [hook.__name__ for hook in model.model.embed_tokens._forward_hooks.values()] == ["make_inputs_require_grads"]


def test_an_adapter_that_is_not_active_costs_nothing():
    from cofcallbacks.counting.layers import estimate

    model = with_lora()
    alone = estimate(model)
    model.add_adapter("reference", model.peft_config["default"])
    assert estimate(model) == alone


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_in_trls_sft_trainer(checkpointing):
    trl, datasets, peft = (pytest.importorskip(*name) for name in (["trl", "1.0"], ["datasets"], ["peft"]))
    trl.SFTTrainer(
        model=texts.llama(num_hidden_layers=4),
        args=texts.arguments(trl.SFTConfig, gradient_checkpointing=checkpointing, num_train_epochs=2),
        train_dataset=datasets.Dataset.from_dict({"input_ids": LORA_BATCH["input_ids"].tolist()}),
        processing_class=texts.tokenizer(),
        peft_config=peft.LoraConfig(r=4, task_type="CAUSAL_LM"),
        callbacks=[CofTimer(peak_flops=1e12)],
    ).train()
    assert texts.recorded_flops(load_run(".")) == approx(lora_flops(with_lora(), checkpointing), rel=0.02)


def test_lora_in_lightning_is_counted_or_null():
    def fit(how):
        trainer = lightning_trainer([CofTimer(flops_per_step=how, peak_flops=1e12)], 2, limit_val_batches=0)
        trainer.fit(lightning_module(with_lora(), id), DataLoader(texts.as_rows(LORA_BATCH), 4))
        return load_run(".")

    summary = fit(None).summary
    assert (summary["mfu"], 'flops_per_step="count"' in summary["unmeasured"]["mfu"]) == (None, True)
    assert texts.recorded_flops(fit("count")) == approx(lora_flops(with_lora()), rel=0.001)
