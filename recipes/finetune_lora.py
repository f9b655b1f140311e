"""Trains LoRA adapters over NVFP4 weights with transformers' `Trainer`, on a UTF-8 text file. It needs peft.

python recipes/finetune_lora.py book.txt --out runs/book-lora

OUT/base holds the packed model and OUT/adapter the adapter. To use them, after importing
mxtensor.integrations.transformers:

PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("OUT/base"), "OUT/adapter")
"""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from mxtensor.integrations.transformers import MXTensorConfig


def parse_options() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--dtype", default="auto", help="float32 is faster on a CPU that lacks bfloat16")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in each example")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    return parser, parser.parse_args()


def main() -> None:
    parser, options = parse_options()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(ids) < 2 * options.length:
        parser.error(f"{options.text} has {len(ids)} tokens, too few for two examples; lower --length, or add text")
    examples = [{"input_ids": window, "labels": window} for window in ids.unfold(0, options.length, options.length)]
    held_out = max(len(examples) // 10, 1)

    # Weights are packed as they are read, so the dense model is never in memory.
    config = MXTensorConfig(options.format)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype, quantization_config=config)
    model.save_pretrained(options.out / "base")
    tokenizer.save_pretrained(options.out / "base")
    lora = peft.LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)
    model.print_trainable_parameters()

    arguments = TrainingArguments(
        output_dir=str(options.out),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        gradient_checkpointing=True,
        logging_steps=10,
        save_strategy="no",
    )
    trainer = Trainer(model, arguments, train_dataset=examples[:-held_out], eval_dataset=examples[-held_out:])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"held-out loss: {before:.4f} before, {trainer.evaluate()['eval_loss']:.4f} after")
    trainer.save_model(str(options.out / "adapter"))


if __name__ == "__main__":
    main()
