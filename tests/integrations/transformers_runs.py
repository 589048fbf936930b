"""Runs of the real Trainer on tiny models, and each sample's own loss in them."""

import torch
import transformers
from torch.nn.functional import cross_entropy
from trainer_checks import Diary, gathered

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "vocab_size": 19}


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SIZES, num_attention_heads=2, initializer_range=0.3, use_cache=False
    )
    return transformers.LlamaForCausalLM(config)


def bert():
    """Its loss is a micro-batch's mean, even where the Trainer hands it a count of labels."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        **SIZES,
        num_attention_heads=2,
        initializer_range=0.3,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    return transformers.BertForSequenceClassification(config)


def texts(count=17):
    """Of unequal lengths. In batches of 3, and 4 to a step, an epoch ends with a group of 3 + 2."""
    generator = torch.Generator().manual_seed(1)
    rows = []
    for n in range(count):
        tokens = torch.randint(1, 9, (7,), generator=generator)
        labels = tokens.clone()
        labels[0] = labels[3 + n % 5 :] = -100
        rows.append({"input_ids": tokens, "labels": labels})
    return rows


def classes(count=17):
    return [row | {"labels": torch.tensor(int(n % 5 == 0))} for n, row in enumerate(texts(count))]


def summed_tokens(logits, labels):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def by_class(trainer, step):
    def loss(model, sample):
        return cross_entropy(model(sample["input_ids"]).logits, sample["labels"])

    return trainer.diary.gradients(step, bert(), loss)


def by_tokens(trainer, step, make=llama):
    """Each sample's summed loss, weighted so that their mean is the loss of the update."""
    batches = trainer.diary.batches[step]
    samples = gathered(sum(len(batch["labels"]) for batch in batches))
    tokens = sum(int((batch["labels"] != -100).sum()) for batch in batches)
    is_shared = trainer.args.average_tokens_across_devices
    weight = sum(samples) / (sum(gathered(tokens)) if is_shared else tokens * len(samples))

    def loss(model, sample):
        return weight * summed_tokens(model(sample["input_ids"]).logits, sample["labels"])

    return trainer.diary.gradients(step, make(), loss)


class Noting(transformers.TrainerCallback):
    def __init__(self, diary, callback):
        self.diary, self.callback = diary, callback

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        self.diary.note_scales(state.global_step, model, optimizer)

    def on_step_end(self, args, state, control, **_):
        self.diary.note_report(state.global_step - 1, self.callback)


class Trainer(transformers.Trainer):
    def training_step(self, model, inputs, *rest):
        self.diary.note_batch(self.state.global_step, self.model, dict(inputs))
        return super().training_step(model, inputs, *rest)


def trainer_for(model, rows, callback, kind=Trainer, keywords=None, **options):
    defaults = {
        "output_dir": "out",
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 4,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "max_grad_norm": 0.05,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "remove_unused_columns": False,
    }
    diary = Diary()
    trainer = kind(
        model,
        transformers.TrainingArguments(**defaults | options),
        train_dataset=rows,
        eval_dataset=rows[:4],
        callbacks=[each for each in (callback, Noting(diary, callback)) if each],
        **keywords or {},
    )
    trainer.diary = diary
    return trainer
