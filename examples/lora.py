"""Fine-tunes distilgpt2 with LoRA, and plots each layer's gradient SNR and the noise scale.

Usage: python examples/lora.py [--text FILE] [--model NAME] [--steps N] [--figure FILE]
Needs transformers, accelerate, peft and matplotlib.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import transformers
from matplotlib import colormaps
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model

from gradvar.integrations.transformers import MonitorCallback

BATCH, ACCUMULATED, LENGTH, EVERY = 8, 2, 32, 2


class History(transformers.TrainerCallback):
    """Keeps what any logger is sent, by step."""

    def __init__(self):
        self.rows = {}

    def on_log(self, args, state, control, logs, **_):
        self.rows.setdefault(state.global_step, {}).update(logs)


def train(name, text, steps):
    """One row of logged numbers for each measured step."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(" ".join(text.split()), verbose=False)["input_ids"]
    rows = [tokens[end - LENGTH : end] for end in range(LENGTH, len(tokens) + 1, LENGTH)]
    if len(rows) < BATCH * ACCUMULATED:
        raise SystemExit(f"--text has {len(tokens)} tokens; give {BATCH * ACCUMULATED * LENGTH}")
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora)
    history = History()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATED,
            learning_rate=2e-3,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            remove_unused_columns=False,
        )
        transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            callbacks=[MonitorCallback(every=EVERY), history],
        ).train()
    return [row | {"step": step} for step, row in history.rows.items() if "gradvar/snr" in row]


def plot(history, path, window=8):
    def smoothed(*names):
        """Their sum, averaged over the last measured steps."""
        values = [sum(row[name] for name in names) for row in history]
        return np.array(
            [np.mean(values[max(n + 1 - window, 0) : n + 1]) for n in range(len(values))]
        )

    layers = {}
    for key in history[0]:
        if key.startswith("gradvar/snr/"):
            number = next(int(part) for part in key.split(".") if part.isdigit())
            layers.setdefault(number, []).append(key.removeprefix("gradvar/snr/"))

    steps = [row["step"] for row in history]
    figure = Figure(figsize=(10, 3.4), dpi=110, layout="constrained")
    loss, snr, scale = figure.subplots(1, 3)
    loss.plot(steps, smoothed("loss"), color="black")
    for number, names in layers.items():
        # A layer's signal and noise are the sums of its parameters'. Their SNRs do not add.
        signal, noise = (
            smoothed(*(f"gradvar/{k}/{n}" for n in names)) for k in ("signal", "noise")
        )
        color = colormaps["viridis"](number / len(layers))
        snr.plot(steps, signal / noise, color=color, label=f"layer {number}")
    scales = [row["gradvar/smoothed_noise_scale"] for row in history]
    scale.plot(steps, scales, color="black", label="all adapters")
    scale.axhline(BATCH * ACCUMULATED, linestyle="--", color="grey", label="batch size")
    loss.set(xlabel="step", ylabel=f"training loss, over {window * EVERY} steps")
    snr.set(xlabel="step", ylabel=f"SNR of one sequence, over {window * EVERY} steps")
    snr.axhline(0, linewidth=0.5, color="grey")  # an estimate of a small SNR can be negative
    scale.set(xlabel="step", ylabel="noise scale (sequences)", ylim=(0, None))
    snr.legend(ncols=2, fontsize="small")
    scale.legend()
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's help topics")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, or its folder")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--figure", default="lora.png")
    options = parser.parse_args(argv)
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    history = train(options.model, text, options.steps)
    plot(history, options.figure)
    return history


if __name__ == "__main__":
    main()
