"""Fine-tunes distilgpt2 on a text file. The first run downloads the model, about 350 MB.

python finetune_gpt2.py --text_file=README.md --max_steps=20

Every field of TrainingArguments is a flag too.
"""

from dataclasses import dataclass
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

from cofcallbacks import CofMem, CofTimer


@dataclass
class DataArguments:
    text_file: str
    model_name: str = "distilbert/distilgpt2"
    block_size: int = 64
    # For MFU on a device whose peak is not known, such as a CPU.
    peak_flops: float | None = None


def main() -> None:
    parser = HfArgumentParser((DataArguments, TrainingArguments))
    parser.set_defaults(
        output_dir="hf_output",
        max_steps=20,
        per_device_train_batch_size=2,
        logging_steps=2,
        save_strategy="no",
        report_to="tensorboard",
    )
    data, args = parser.parse_args_into_dataclasses()

    tokenizer = AutoTokenizer.from_pretrained(data.model_name)
    ids = tokenizer(Path(data.text_file).read_text(encoding="utf-8-sig"), verbose=False)["input_ids"]
    blocks = [
        ids[start : start + data.block_size] for start in range(0, len(ids) - data.block_size + 1, data.block_size)
    ]
    if not blocks:
        parser.error(f"{data.text_file} has {len(ids)} tokens, fewer than one block of {data.block_size}")

    Trainer(
        model=AutoModelForCausalLM.from_pretrained(data.model_name),
        args=args,
        train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
        callbacks=[CofTimer(peak_flops=data.peak_flops), CofMem()],
    ).train()


if __name__ == "__main__":
    main()
