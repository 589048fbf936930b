"""Fine-tunes distilgpt2 with LoRA, and plots the noise scale and each adapter's share of the noise.

Usage: python examples/lora.py [--text FILE] [--model NAME] [--steps N] [--figure FILE]
Needs transformers, accelerate, peft and matplotlib.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import transformers
from peft import LoraConfig, get_peft_model

from gradvar.integrations.transformers import MonitorCallback

BATCH, ACCUMULATED, LENGTH, EVERY = 8, 2, 32, 2


def train(name, text, steps):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(" ".join(text.split()), verbose=False)["input_ids"]
    rows = [tokens[end - LENGTH : end] for end in range(LENGTH, len(tokens) + 1, LENGTH)]
    if len(rows) < BATCH * ACCUMULATED:
        raise SystemExit(f"--text has {len(tokens)} tokens; give {BATCH * ACCUMULATED * LENGTH}")
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora)
    callback = MonitorCallback(every=EVERY)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATED,
            learning_rate=2e-3,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            remove_unused_columns=False,
        )
        transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            callbacks=[callback],
        ).train()
    return callback


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's help topics")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, or its folder")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--figure", default="lora.png")
    options = parser.parse_args(argv)
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    callback = train(options.model, text, options.steps)
    print(callback.report, callback.monitor, sep="\n\n")
    callback.monitor.plot().savefig(options.figure, dpi=100)
    return callback


if __name__ == "__main__":
    main()
