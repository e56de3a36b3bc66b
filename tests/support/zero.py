"""Trains a tiny Llama under the real DeepSpeed, on the CPU, against a simulated clock. Run it with torchrun.

Each argument is a case, such as `lightning-3-bf16`. It is trained with our callbacks and without, in a folder of
that name, where each rank also leaves what it saw. One process takes several, as the imports are most of the time.
"""

import contextlib
import importlib
import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from torch.utils.data import DataLoader

from cofcallbacks import CofMem, CofTimer, cofrecord
from support import planted, texts
from support.simulated import Clock

STEPS, ACCUMULATED, BATCH, LENGTH, REAL_TOKENS = 4, 2, 2, 16, 12
DELAYS_S = {"forward": 0.02, "backward": 0.03, "optimizer": 0.05}


def load_deepspeed():
    import deepspeed

    # Its shared-memory collectives take a minute or two to compile. Without them it uses gloo, as it does off Linux.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def config(stage, variant=""):
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    zero |= {"stage3_param_persistence_threshold": 0} if stage == 3 and variant != "persistent" else {}
    options = {"zero_allow_untested_optimizer": True, "train_micro_batch_size_per_gpu": BATCH}
    if variant == "offload":
        zero["offload_optimizer"], options["zero_force_ds_cpu_optimizer"] = (
            {"device": "cpu", "pin_memory": False},
            False,
        )
    if variant == "manual":
        options["managed_gradient_accumulation"] = False
    return options | {"zero_optimization": zero, "bf16": {"enabled": variant == "bf16"}}


def network(plant, attention="eager"):
    torch.manual_seed(0)
    model = texts.llama(attention)
    model.lm_head.register_forward_pre_hook(lambda *_: plant("forward"))
    model.lm_head.register_forward_hook(lambda _, __, logits: planted.PlantedBackward.apply(logits, plant))
    return model


def rows():
    batch = texts.full_batch(BATCH * ACCUMULATED * STEPS * int(os.environ["WORLD_SIZE"]), LENGTH)
    batch["attention_mask"][:, REAL_TOKENS:] = 0
    return texts.as_rows(batch)


def with_contiguous_labels(model, args, kwargs):
    """The loss needs that of Ulysses' slices. On a GPU the copy to the device sees to it."""
    return args, kwargs | {"shift_labels": kwargs["shift_labels"].contiguous()}


def in_transformers(callbacks, plant, stage, variant):
    import accelerate
    import transformers

    # Left to itself, accelerate finds no back end for DeepSpeed on the CPU, and takes each rank for the only one.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerate.PartialState(backend="gloo")
    options, data, model = {}, rows(), network(plant, "sdpa" if variant == "ulysses" else "eager")
    if variant == "ulysses":
        handler = accelerate.utils.DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
        options["parallelism_config"] = accelerate.ParallelismConfig(
            sp_backend="deepspeed", sp_size=2, sp_handler=handler
        )
        model.register_forward_pre_hook(with_contiguous_labels, with_kwargs=True)
        ids = [row["input_ids"] * row["attention_mask"] for row in data]
        data = [{"input_ids": row, "labels": row, "position_ids": torch.arange(LENGTH)} for row in ids]
    arguments = texts.arguments(
        deepspeed=config(stage, variant) | {"gradient_accumulation_steps": "auto"},
        accelerator_config={"use_configured_state": True},
        use_cpu=False,  # With it, accelerate would leave DeepSpeed out.
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        max_steps=STEPS,
        dataloader_pin_memory=False,
        **options,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        torch.utils.data.default_collate,
        data,
        processing_class=texts.tokenizer(),
        callbacks=callbacks,
        optimizer_cls_and_kwargs=(planted.Adam, {"plant": plant}),
    )
    attentions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa = attentions["sdpa"]
    trainer.train()
    # All of this is made for one training in a process.
    attentions["sdpa"] = sdpa
    if groups := sys.modules.get("deepspeed.runtime.sequence_parallel.parallel_state_sp"):
        importlib.reload(groups)
    accelerate.state.AcceleratorState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    return trainer.model_wrapped


def in_lightning(callbacks, plant, stage, variant):
    from lightning.pytorch import LightningModule, strategies

    class OnTheCpu(strategies.DeepSpeedStrategy):
        """Without the two checks that the devices are GPUs, and with the index that a GPU would have."""

        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            strategies.DDPStrategy.setup_environment(self)

        def setup_distributed(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = network(plant), variant != "manual"

        def training_step(self, batch):
            loss = self.net(**batch).loss
            if not self.automatic_optimization:
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def configure_optimizers(self):
            return planted.Adam(self.parameters(), plant)

    trainer = planted.lightning_trainer(
        callbacks,
        STEPS,
        strategy=OnTheCpu(config=config(stage, variant), process_group_backend="gloo"),
        precision="bf16-true" if variant == "bf16" else "32-true",
        devices=int(os.environ["WORLD_SIZE"]),
        accumulate_grad_batches=1 if variant == "manual" else ACCUMULATED,
    )
    trainer.fit(Module(), DataLoader(rows(), BATCH))
    return trainer.strategy.model


def in_a_loop(callbacks, plant, stage, variant):
    import deepspeed

    model, settings = network(plant), config(stage, variant) | {"gradient_accumulation_steps": ACCUMULATED}
    deepspeed.init_distributed("gloo")
    with cofrecord(callbacks, folder="cof") if callbacks else contextlib.nullcontext():
        optimizer = planted.Adam(model.parameters(), plant)
        engine, _, batches, _ = deepspeed.initialize(
            model=model, optimizer=optimizer, training_data=rows(), config=settings
        )
        for batch in batches:
            engine.backward(engine(**batch).loss)
            engine.step()
    return engine


TRAINERS = {"transformers": in_transformers, "lightning": in_lightning, "loop": in_a_loop}


def own_weights(engine):
    return [getattr(weights, "ds_tensor", weights).detach().clone() for weights in engine.parameters()]


def split_as_a_loop_gives_it(engine):
    from cofcallbacks.probes.memory_split import state_bytes

    model, inner = torch.nn.ModuleList([engine]), engine.basic_optimizer
    return [state_bytes("cpu", model, given) for given in ([inner], [engine.optimizer], [inner, engine.optimizer])]


def run_case(case):
    framework, stage, variant = [*case.split("-"), ""][:3]
    train, clock = TRAINERS[framework], Clock()
    plant, device = planted.Plant(clock.sleep, **DELAYS_S), clock.device()
    timer = CofTimer(peak_flops=1e9, flops_per_step="count" if framework == "lightning" else None, device=device)
    engine = train([timer, CofMem(device=device)], plant, int(stage), variant)
    bare = train([], planted.Plant(), int(stage), variant)
    return {
        "identical": all(map(torch.equal, own_weights(engine), own_weights(bare))),
        "patched": sorted(vars(engine).keys() - vars(bare).keys()),
        "updates": engine.global_steps,
        "calls": plant.calls,
        "loop_splits": split_as_a_loop_gives_it(engine),
    }


def main():
    load_deepspeed()
    home = Path.cwd()
    for case in sys.argv[1:]:
        (home / case).mkdir(exist_ok=True)
        os.chdir(home / case)
        Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(run_case(case)))
    # gloo aborts a process that exits while one of its threads still frees a tensor.
    torch.distributed.destroy_process_group()
    time.sleep(0.2)


if __name__ == "__main__":
    main()
