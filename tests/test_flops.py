"""The FLOPs behind MFU, against torch's own counter with eager attention."""

import copy
import inspect
import json
import os
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx
from support import texts
from support.commands import run, torchrun
from support.planted import Plant, lightning_trainer, loader, module_class
from support.records import Loop
from support.simulated import Clock
from torch import nn
from torch.utils.data import DataLoader

from cofcallbacks import CofTimer, load_run
from cofcallbacks.devices.base import Device

pytestmark = pytest.mark.trainer

LENGTH = 128
BERT = {"vocab_size": 256, "hidden_size": 48, "num_hidden_layers": 2, "intermediate_size": 96}


def gpt2(attention):
    config = transformers.GPT2Config(vocab_size=999, n_embd=32, n_layer=2, n_head=2, attn_implementation=attention)
    return transformers.GPT2LMHeadModel(config)


def bert(attention):
    return transformers.BertForMaskedLM(transformers.BertConfig(**BERT, attn_implementation=attention))


def lora(attention):
    peft = pytest.importorskip("peft")
    model = texts.llama(attention, num_hidden_layers=6)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))


def only_the_top(attention):
    model = texts.llama(attention, num_hidden_layers=4)
    nn.ModuleList([model.model.embed_tokens, *model.model.layers[:3]]).requires_grad_(False)
    return model


def train(model, batches, how=None, collator=None, timer=None, **options):
    """One step for each batch, in their order."""

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (row for batch in batches for row in (batch if collator else texts.as_rows(batch)))

    size = len(batches[0] if collator else batches[0]["labels"])
    arguments = texts.arguments(max_steps=len(batches), per_device_train_batch_size=size, **options)
    callbacks = [CofTimer(flops_per_step=how, peak_flops=1e12, **timer or {})]
    transformers.Trainer(model, arguments, collator, Batches(), callbacks=callbacks).train()
    return load_run(".")


def counted(work, batches=None, **options):
    """The summary of a loop whose forward pass is `work`."""
    loop = Loop(CofTimer(flops_per_step="count", peak_flops=1e12), **options)
    for batch in batches or [torch.ones(1, 2)] * 3:
        loop.timeline.work("data")
        loop.timeline.work("forward")
        loop.timeline.add_batch(*loop.recording.counter.count(batch))
        work()
        loop.clock.sleep(1)
        loop.timeline.complete_step(0)
    return loop.finish().summary


@pytest.mark.parametrize("how", [None, "count"])
@pytest.mark.parametrize("make", [gpt2, texts.llama, bert, lora, only_the_top])
def test_real_architectures(make, how):
    batch = texts.full_batch(2, LENGTH)
    truth = texts.torchs_flops(make("eager"), batch)
    assert texts.recorded_flops(train(make("sdpa"), [batch] * 2, how)) == approx(truth, rel=0.03)


@pytest.mark.parametrize("renamed", [False, True])
def test_a_classifiers_head_sees_one_token(renamed):
    kind = transformers.BertForSequenceClassification
    kind = type("Mine", (kind,), {"__module__": __name__}) if renamed else kind
    model = kind(transformers.BertConfig(**BERT, num_labels=500, attn_implementation="eager"))
    batch = texts.full_batch(2, LENGTH) | {"labels": torch.tensor([1, 2])}
    assert texts.recorded_flops(train(model, [batch] * 2)) == approx(texts.torchs_flops(model, batch), rel=0.01)


class TwoPasses(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.post_init()

    def forward(self, input_ids, attention_mask, labels):
        first, second = (self.bert(input_ids, attention_mask).pooler_output for _ in range(2))
        return transformers.modeling_outputs.MaskedLMOutput(loss=(first * second).sum(), logits=first)


def test_a_forward_of_the_users_own_has_no_estimate_but_can_be_counted():
    model, batch = TwoPasses(transformers.BertConfig(**BERT, attn_implementation="eager")), texts.full_batch(2, 16)
    summary = train(model, [batch] * 2).summary
    assert (summary["mfu"], "TwoPasses has its own forward" in summary["unmeasured"]["mfu"]) == (None, True)
    assert texts.recorded_flops(train(model, [batch] * 2, "count")) == approx(texts.torchs_flops(model, batch))


@pytest.mark.parametrize("how", [None, "count"])
def test_unfreezing_in_transformers_costs_the_mfu(how):
    model = only_the_top("eager")
    model.lm_head.register_forward_hook(lambda *_: model.requires_grad_(True) and None)
    summary = train(model, [texts.full_batch(2, 16)] * 3, how).summary
    assert (summary["mfu"], "frozen or unfrozen" in summary["unmeasured"]["mfu"]) == (None, True)


@pytest.mark.parametrize("unfrozen", [range(0), range(30, 99), range(30, 40), range(59, 99)], ids=str)
def test_unfreezing_in_lightning_costs_the_mfu_and_freezing_at_the_end_does_not(unfrozen):
    clock = Clock()

    class Module(module_class()):
        def training_step(self, batch, batch_idx):
            clock.sleep(1)
            self.layer[0].requires_grad_(batch_idx in unfrozen)
            return self.layer(batch).sum()

        def on_train_end(self):
            if not unfrozen:
                self.freeze()

    module = Module(None)
    module.layer = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8))
    timer = CofTimer(flops_per_step="count", peak_flops=1e12, device=clock.device())
    lightning_trainer([timer], 60, limit_val_batches=0).fit(module, DataLoader(torch.ones(120, 8), 2))
    if unfrozen:
        assert "frozen or unfrozen" in load_run(".").summary["unmeasured"]["mfu"]
    else:
        assert texts.recorded_flops(load_run(".")) == approx(3 * 2 * 2 * 8 * 8)


def t5(source, target):
    config = transformers.T5Config(vocab_size=999, d_model=16, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    batch = texts.full_batch(2, source) | {"labels": torch.ones(2, target).long()}
    return transformers.T5ForConditionalGeneration, config, batch


def whisper(frames, target):
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": frames // 2}
    config = transformers.WhisperConfig(vocab_size=99, pad_token_id=0, decoder_start_token_id=1, **sizes)
    batch = {"input_features": torch.ones(2, 80, frames), "labels": torch.ones(2, target).long()}
    return transformers.WhisperForConditionalGeneration, config, batch


def clip(side, caption):
    class Clip(transformers.CLIPModel):
        def forward(self, input_ids, attention_mask, pixel_values, labels):
            return super().forward(input_ids, pixel_values, attention_mask, return_loss=True)

    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tower | {"image_size": side, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=tower, vision_config=vision, projection_dim=4)
    return Clip, config, texts.full_batch(2, caption) | {"pixel_values": torch.ones(2, 3, side, side)}


@pytest.mark.parametrize("later", [20, 30])
@pytest.mark.parametrize("make", [t5, whisper, clip])
def test_a_count_of_two_inputs_holds_only_while_both_keep_their_size(make, later):
    kind, config, batch = make(20, 20)
    model = kind._from_config(config, attn_implementation="eager")
    record = train(model, [batch] + [make(20, later)[2]] * 2, "count")
    if later == 20:
        assert texts.recorded_flops(record) == approx(texts.torchs_flops(model, batch), rel=0.01)
    else:
        assert (record.summary["mfu"], "differ in size" in record.summary["unmeasured"]["mfu"]) == (None, True)


def ids(length):
    return torch.ones(2, length).long()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda size: {"input_ids": ids(size), "labels": torch.ones(2, 9), "weights": torch.ones(2, size)}, None),
        (lambda size: ({"input_ids": ids(size), "attention_mask": torch.ones(2, 1, size, size)}, torch.ones(2)), None),
        (lambda size: {"a_input_ids": ids(size), "b_input_ids": ids(2 * size)}, None),
        (lambda size: (torch.ones(2, 3, 32, 32), {"boxes": torch.ones(2, size, 4)}), None),
        (lambda size: {"a_input_ids": ids(size), "b_input_ids": ids(9)}, "differ in size"),
        (lambda size: {"input_ids": ids(size), "images": [torch.ones(3, 9, 9)] * 2}, "differ in size"),
        (lambda size: (torch.ones(2, 3, 32, 32), ids(size)), "differ in size"),
        (lambda size: torch.ones(2, size, 3), "differ in size"),
        (lambda size: ["a" * size] * 2, "no tensor"),
    ],
)
def test_which_inputs_a_count_depends_on(make, reason):
    matrix = torch.ones(4, 4)
    summary = counted(lambda: matrix @ matrix, [make(10), make(20), make(20)])
    assert summary["mfu"] is None and reason in summary["unmeasured"]["mfu"] if reason else summary["mfu"] > 0


@pytest.mark.parametrize(("how", "attention"), [(None, "sdpa"), ("count", "sdpa"), ("count", "eager")])
def test_attention_follows_each_batchs_length(how, attention):
    batches = [texts.full_batch(1, length) for length in (24, 512, 40, 256)]
    truth = sum(texts.torchs_flops(texts.llama(), batch) for batch in batches[1:]) / 3
    assert texts.recorded_flops(train(texts.llama(attention), batches, how)) == approx(truth, rel=0.001)


@pytest.mark.parametrize(("how", "reentrant"), [(None, False), ("count", False), ("count", True)])
def test_what_gradient_checkpointing_does_again_is_not_the_models_work(how, reentrant):
    batch = texts.full_batch(2, LENGTH)
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    record = train(texts.llama("sdpa"), [batch] * 2, how, **options)
    assert texts.recorded_flops(record) == approx(texts.torchs_flops(texts.llama(), batch), rel=0.001)


@pytest.mark.parametrize("keeps_apart", [False, True])
def test_packed_sequences_attend_as_their_kernel_has_them(keeps_apart):
    if not hasattr(transformers, "AttentionInterface"):
        pytest.skip("this transformers takes no attention function of ours")
    # Stands in for flash attention, which needs a GPU. Only its name matters.
    transformers.AttentionInterface.register("apart", transformers.AttentionInterface()["sdpa"])
    lengths, model = (100, 20, 8), texts.llama("apart" if keeps_apart else "sdpa")
    record = train(model, [texts.rows(*lengths)] * 2, collator=transformers.DataCollatorWithFlattening())
    rows = lengths if keeps_apart else [sum(lengths)]
    truth = sum(texts.torchs_flops(texts.llama(), texts.full_batch(1, length)) for length in rows)
    assert texts.recorded_flops(record) == approx(truth, rel=0.001)


def test_the_users_own_count_of_tokens_leaves_the_flops_alone():
    batch = texts.full_batch(2, 16)
    record = train(texts.llama(), [batch] * 2, timer={"count_tokens": lambda batch: 5})
    assert texts.recorded_flops(record) == approx(texts.torchs_flops(texts.llama(), batch), rel=0.001)


def test_weights_that_zero_3_has_taken_away():
    from cofcallbacks.adapters.hf.work import model_flops

    model = gpt2("eager")
    truth, trainer = texts.torchs_flops(model, texts.full_batch(1, 8)), transformers.Trainer(model, texts.arguments())
    for weight in model.parameters():  # As deepspeed.zero.Init leaves them.
        weight.grad, weight.ds_numel, weight.ds_shape, weight.data = None, weight.numel(), weight.shape, torch.empty(0)
    _, per_token, *rest = model_flops(trainer)
    assert 8 * per_token == approx(truth, rel=0.02)
    assert 8 * per_token + 64 * rest[1] == truth


def test_experts_have_no_estimate_but_can_be_counted():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=16, num_hidden_layers=1, attn_implementation="eager", **sizes)
    model, batch = transformers.MixtralForCausalLM(config), texts.full_batch(2, 16)
    assert "no formula for the FLOPs of mixtral" in train(model, [batch] * 2).summary["unmeasured"]["mfu"]
    # The projections, the router, two of the eight experts, the head, and attention.
    weights = 32 * (32 + 16 + 16 + 32) + 32 * 8 + 2 * 3 * 32 * 64 + 32 * 16 + 2 * 16 * 32
    assert texts.recorded_flops(train(model, [batch] * 2, "count")) == approx(6 * weights * 32, rel=0.01)


@pytest.mark.slow
@pytest.mark.recent_torch
def test_sharded_models():
    run(*torchrun(2), Path(__file__).parent / "support/sharded_flops.py", env={"PYTHONPATH": os.pathsep.join(sys.path)})
    found = json.loads(Path("flops.json").read_text())
    assert found == dict.fromkeys(found, approx(1, rel=0.01))
    assert len(found) == 7


@pytest.mark.slow
def test_each_architecture_with_a_formula_at_its_real_width():
    from torch.utils.flop_counter import FlopCounterMode

    from cofcallbacks.counting.layers import CHECKED, estimate

    pytest.importorskip("transformers", "5.0")
    shares, length = {}, 512
    for name in filter(transformers.CONFIG_MAPPING.__contains__, CHECKED):
        config = transformers.AutoConfig.for_model(name, use_cache=False, layerdrop=0.0)
        config.num_hidden_layers = 2
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            model, ids = kind.from_config(config, attn_implementation="eager").train(), torch.ones(1, length).long()
            try:
                logits = model(ids, attention_mask=torch.ones_like(ids)).logits
            except (RuntimeError, NotImplementedError):  # It looked at the mask's values, and a meta tensor has none.
                logits = model(ids, attention_mask=torch.ones(1, 1, length, length)).logits
            logits.sum().backward()
        formula = estimate(model)
        shares[name] = (formula.flops + formula.per_pair * length) * length / counter.get_total_flops()
    assert shares == dict.fromkeys(shares, approx(1, rel=0.01))
    assert len(shares) > 40


@pytest.mark.slow
def test_distilgpt2():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    batch = texts.full_batch(1, 64)
    truth = texts.torchs_flops(model, batch)
    assert texts.recorded_flops(train(model, [batch] * 2, optim="sgd")) == approx(truth, rel=0.001)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_is_counted_and_stays_compiled(fullgraph):
    if not hasattr(torch.compiler, "set_stance"):
        pytest.skip("needs torch 2.6")
    torch.compiler.reset()
    compiled_calls = []

    def backend(graph, inputs):
        return lambda *args: (compiled_calls.append(1), graph(*args))[1]

    class Module(module_class()):
        def training_step(self, batch, batch_idx):
            return self.layer(batch).sum()

    module = Module(None)
    module.layer = torch.compile(nn.Sequential(nn.Linear(8, 16), nn.ReLU()), backend=backend, fullgraph=fullgraph)
    timer = CofTimer(flops_per_step="count", peak_flops=1e12)
    lightning_trainer([timer], 6, limit_val_batches=0).fit(module, DataLoader([torch.ones(8)] * 24, 4))
    assert len(compiled_calls) == 5
    assert texts.recorded_flops(load_run(".")) == approx(4 * 2 * 2 * 8 * 16)


def test_a_torch_that_cannot_pause_compiling_does_not_count_compiled_code(monkeypatch):
    monkeypatch.delattr(torch.compiler, "set_stance", raising=False)
    torch.compiler.reset()
    matrix = torch.ones(4, 4)
    assert counted(lambda: matrix @ matrix)["mfu_basis"]["flops"] == 128
    square = torch.compile(lambda x: x @ x, backend="eager")
    assert "needs torch 2.6" in counted(lambda: square(matrix))["unmeasured"]["mfu"]


@pytest.mark.recent_torch
@pytest.mark.parametrize(
    "compiled", [pytest.param(True, marks=pytest.mark.filterwarnings("error:flex_attention")), False]
)
def test_flex_attention_costs_only_the_mfu(compiled):
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()
    attend = torch.compile(flex_attention, backend="eager", fullgraph=True) if compiled else flex_attention
    query, results = torch.randn(1, 2, 16, 16), []
    summary = counted(lambda: results.append(attend(query, query, query)))
    assert (summary["mfu"], "FlexAttention skips" in summary["unmeasured"]["mfu"]) == (None, True)
    torch.testing.assert_close(results, [nn.functional.scaled_dot_product_attention(query, query, query)] * 3)


def _flows():
    """Each takes a layer that it uses from its closure, whose gradient is lost unless the operator is traced."""
    import torch._higher_order_ops as operators
    from torch.utils.checkpoint import checkpoint

    def cond(layer, x):
        return torch.cond(x.sum() > 0, lambda y: layer(y).sin(), lambda y: layer(y).cos(), (x,))

    return {
        "cond": cond,
        "while_loop": lambda layer, x: torch.while_loop(
            lambda turn, y: turn < 2, lambda turn, y: (turn + 1, layer(y)), (torch.tensor(0), x)
        )[1],
        "scan": lambda layer, x: operators.scan(lambda y, row: (layer(y + row), y * 2), x[0].clone(), x)[1],
        "map": lambda layer, x: operators.map(lambda row: layer(row), x),
        "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        "cond in a checkpoint": lambda layer, x: checkpoint(cond, layer, x, use_reentrant=False),
    }


def fit_flow(name, compiled, how):
    torch.compiler.reset()
    torch.manual_seed(0)
    flow = torch.compile(_flows()[name], backend="aot_eager", fullgraph=True) if compiled else _flows()[name]

    class Module(module_class()):
        def training_step(self, batch, batch_idx):
            return flow(self.layer[1], self.layer[0](batch)).square().sum()

    module = Module(None)
    module.layer = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    timer = CofTimer(flops_per_step=how, peak_flops=1e12)
    lightning_trainer([timer], 4, limit_val_batches=0).fit(module, DataLoader(torch.randn(8, 4), 2))
    return list(module.layer.parameters())


@pytest.mark.slow
@pytest.mark.recent_torch
@pytest.mark.parametrize(
    ("name", "compiled"),
    # torch cannot compile the last.
    [*product(["cond", "while_loop", "scan", "map", "checkpoint"], [False, True]), ("cond in a checkpoint", False)],
)
def test_control_flow_trains_as_it_does_uncounted(name, compiled):
    torch.testing.assert_close(fit_flow(name, compiled, None), fit_flow(name, compiled, "count"))
    assert inspect.isfunction(torch.compile)  # Our stand-in has gone.
    if name == "checkpoint":
        assert texts.recorded_flops(load_run(".")) == approx(5 * 2 * 2 * 4 * 4)
    else:
        assert "cannot be seen" in load_run(".").summary["unmeasured"]["mfu"]


@pytest.mark.recent_torch
def test_control_flow_on_a_torch_that_lets_no_such_operator_through_a_mode(monkeypatch):
    from cofcallbacks.probes import flop_count

    monkeypatch.setattr(flop_count.FlopCount, "supports_higher_order_operators", False)
    monkeypatch.setattr(flop_count, "_MODES_TAKE_ANY_OPERATOR", False)
    fit_flow("cond", False, "count")
    assert "cannot be seen" in load_run(".").summary["unmeasured"]["mfu"]


def test_a_formula_that_fails_costs_only_the_mfu(monkeypatch):
    from torch.utils.flop_counter import flop_registry

    monkeypatch.setitem(flop_registry, torch.ops.aten.mm, lambda *args, **kwargs: 1 / 0)
    matrix = torch.ones(4, 4)
    summary = counted(lambda: matrix @ matrix)
    assert (summary["steps"], summary["mfu"], "ZeroDivisionError" in summary["unmeasured"]["mfu"]) == (3, None, True)


def test_a_product_without_a_formula_is_not_taken_for_free():
    matrix = torch.ones(4, 4)
    summary = counted(lambda: (matrix @ matrix, torch.addbmm(matrix, matrix[None], matrix[None])))
    assert (summary["mfu"], "aten.addbmm" in summary["unmeasured"]["mfu"]) == (None, True)


def test_a_forward_pass_on_other_threads_is_not_taken_for_free():
    layer = nn.Linear(4, 4)

    def as_data_parallel_does():
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor() as pool:
            pool.submit(layer, torch.ones(2, 4)).result().sum().backward()

    assert "other threads" in counted(as_data_parallel_does)["unmeasured"]["mfu"]


def test_counting_leaves_the_weights_as_they_were():
    model = gpt2("sdpa")
    twin = copy.deepcopy(model)
    train(model, [texts.full_batch(2, 16)] * 2, "count")
    train(twin, [texts.full_batch(2, 16)] * 2)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


@pytest.mark.parametrize(("later_side", "flops"), [(8, 2 * 2 * 2 * 3 * 8 * 8), (16, None)])
def test_a_count_holds_only_for_inputs_of_its_size(later_side, flops):
    class Module(module_class()):
        def training_step(self, batch, batch_idx):
            return self.layer(batch).sum()

    module = Module(None)
    module.layer = nn.Conv2d(3, 1, 1)
    images = [torch.ones(3, 8, 8)] * 2 + [torch.ones(3, later_side, later_side)] * 4
    timer = CofTimer(flops_per_step="count", peak_flops=1e12)
    lightning_trainer([timer], 3, limit_val_batches=0).fit(module, DataLoader(images, 2))
    if flops:
        assert texts.recorded_flops(load_run(".")) == approx(flops)
    else:
        assert "differ in size" in load_run(".").summary["unmeasured"]["mfu"]


@pytest.mark.parametrize(
    ("names", "peak_of_each", "peak_flops"),
    [
        (("NVIDIA H200",) * 4, None, 4 * 989e12),
        (("NVIDIA H200", "NVIDIA A100-SXM4-80GB"), None, 989e12 + 312e12),
        (("Mystery",) * 2, 1e14, 2e14),
        (("NVIDIA H200", "Mystery"), None, None),
    ],
)
def test_the_peak_is_that_of_all_the_gpus_in_use(names, peak_of_each, peak_flops):
    device = type("Several", (Device,), {"name": names[0], "names": names})(Clock())
    loop = Loop(CofTimer(flops_per_step=1e14, peak_flops=peak_of_each), device=device).steps(5, forward=1.0)
    summary = loop.finish().summary
    if peak_flops:
        assert summary["mfu"] == approx(1e14 / peak_flops) == loop.points[-1][1]["cof_speed/mfu"]
    else:
        assert (summary["mfu"], "no peak is known for Mystery" in summary["unmeasured"]["mfu"]) == (None, True)


def test_one_uncounted_step_does_not_cost_the_loggers_their_mfu():
    loop = Loop(CofTimer(peak_flops=1e12), model_flops=lambda: ("samples", 1e11))
    loop.steps(4, forward=1.0).steps(1, counts=(None, None, None), forward=3.0).steps(4, forward=1.0).finish()
    assert loop.points[-1][1]["cof_speed/mfu"] == approx(0.4)


def test_the_modules_flops_per_batch_count_for_each_micro_batch():
    clock = Clock()
    module = module_class()(Plant(clock.sleep, forward=0.5))
    module.flops_per_batch = 1e11
    timer = CofTimer(peak_flops=1e12, device=clock.device())
    lightning_trainer([timer], 3, accumulate_grad_batches=2, limit_val_batches=0).fit(module, loader(None, 6))
    assert load_run(".").summary["mfu"] == approx(0.2)
