"""TRL's trainers as they come, against each example's own loss in a float64 loop."""

import pytest
import torch
from torch.nn import functional

trl = pytest.importorskip("trl")

import datasets  # noqa: E402
import peft  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
from trainer_checks import Diary, gradient_of  # noqa: E402
from transformers_runs import SIZES, Noting  # noqa: E402

from gradvar.integrations.transformers import MonitorCallback  # noqa: E402
from torch_checks import stacked  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:gradvar logs nothing")]
with_and_without_lora = pytest.mark.parametrize("lora", [False, True])

WORDS = ["<pad>", "<end>", *"abcdefghijklmnopq"]


def tokenizer():
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "a")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>"
    )


def text(seed, shortest=1):
    generator = torch.Generator().manual_seed(seed)
    return "".join(
        f" {WORDS[n]}" for n in torch.randint(2, 19, (shortest + seed % 4,), generator=generator)
    )


def model_of(lora, kind=transformers.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    model = kind(
        transformers.LlamaConfig(
            **SIZES, **ids, num_attention_heads=2, initializer_range=0.3, **settings
        )
    )
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config) if lora else model


def trained(name, model, rows, keywords=None, **options):
    """Two steps of two micro-batches each. The diary has what each loss was computed from.

    Runs with LoRA keep the callback's default, and so measure from the second step on.
    """
    plain = {} if isinstance(model, peft.PeftModel) else {"optimizer": False}
    diary, callback = Diary(), MonitorCallback(every=1, **plain)

    class Trainer(getattr(trl, f"{name}Trainer")):
        def compute_loss(self, model, inputs, *rest, **more):
            diary.note_batch(self.state.global_step, self.model, dict(inputs))
            return super().compute_loss(model, inputs, *rest, **more)

    defaults = {"max_steps": 2, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    on_a_cpu = {"use_cpu": True, "bf16": False}
    config = getattr(trl, f"{name}Config")(
        "out", learning_rate=0.01, **defaults | quiet | on_a_cpu | options
    )
    Trainer(
        model=model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        callbacks=[callback, Noting(diary, callback)],
        **keywords or {},
    ).train()
    assert set(callback.monitor.routes.values()) == {"factors"}
    return diary, str(callback.monitor).splitlines()[-1].split(None, 1)[1]


def check(diary, model, losses):
    """`losses(model, batches)` gives those of a step's examples."""

    def expected(step):
        model.load_state_dict(diary.weights[step], strict=False)
        parameters = {n: p for n, p in model.double().named_parameters() if p.requires_grad}
        return stacked(
            parameters,
            [gradient_of(each, parameters) for each in losses(model, diary.batches[step])],
        )

    is_scaled = isinstance(model, peft.PeftModel)
    diary.check([1] if is_scaled else [0, 1], expected, tolerance=1e-3, scaled=is_scaled)


def log_probs(model, tokens):
    """Of each token but the first, in one sequence."""
    return -functional.cross_entropy(
        model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none"
    )


def documents(batch):
    """Their tokens, and which of those have a loss."""
    for row, (tokens, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
        starts = (
            (batch["position_ids"][row] == 0).nonzero()[1:, 0] if "position_ids" in batch else []
        )
        for own, wanted in zip(
            tokens.tensor_split([*starts]), labels.tensor_split([*starts]), strict=True
        ):
            if own.any():  # or it is padding
                yield own[own != 0], wanted[own != 0][1:] >= 0


@with_and_without_lora
@pytest.mark.parametrize(
    "options",
    [{}, {"packing": True, "max_length": 14}, {"padding_free": True, "max_length": None}],
    ids=str,
)
def test_sft(options, lora):
    def losses(model, batches):
        every = [each for batch in batches for each in documents(batch)]
        weight = len(every) / sum(counted.sum().double() for _, counted in every)
        return (-weight * log_probs(model, tokens)[counted].sum() for tokens, counted in every)

    rows = [{"text": text(n, 2)} for n in range(40)]
    diary, words = trained("SFT", model_of(lora, tie_word_embeddings=True), rows, **options)
    assert words == ("documents" if options else "rows")
    lengths = [len(tokens) for batch in diary.batches[1] for tokens, _ in documents(batch)]
    assert diary.reports[1].tokens == sum(lengths)
    check(diary, model_of(lora, tie_word_embeddings=True), losses)


def preferences():
    return [
        {"prompt": text(n), "chosen": text(n + 21), "rejected": text(n + 42)} for n in range(12)
    ]


def pairs(batches, score):
    """score(tokens, row, batch) of each chosen row, less that of its rejected one."""
    for batch in batches:
        rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        rows = [(tokens[mask], row, batch) for row, (tokens, mask) in enumerate(rows)]
        for chosen, rejected in zip(rows, rows[len(rows) // 2 :], strict=False):
            yield score(*chosen) - score(*rejected)


@with_and_without_lora
@pytest.mark.parametrize("size", [1, 3])
def test_dpo(lora, size):
    reference = model_of(lora).double()

    def losses(model, batches):
        def score(tokens, row, batch):
            ratios = log_probs(model, tokens) - log_probs(reference, tokens).detach()
            return ratios[batch["completion_mask"][row, 1 : len(tokens)].bool()].sum()

        return (-functional.logsigmoid(0.1 * each) for each in pairs(batches, score))

    keywords = {} if lora else {"ref_model": model_of(lora)}
    diary, words = trained(
        "DPO", model_of(lora), preferences(), keywords, per_device_train_batch_size=size
    )
    assert words == "pairs of rows"
    check(diary, model_of(lora), losses)


@with_and_without_lora
def test_reward(lora):
    def losses(model, batches):
        margins = pairs(batches, lambda tokens, *_: model(tokens[None]).logits[0, 0])
        return (-functional.logsigmoid(each) for each in margins)

    make = lambda: model_of(lora, transformers.LlamaForSequenceClassification, num_labels=1)  # noqa: E731
    diary, words = trained("Reward", make(), preferences())
    assert words == "pairs of rows"
    check(diary, make(), losses)


@with_and_without_lora
def test_grpo(lora):
    def losses(model, batches):
        """The policy has not moved yet, so the ratio is 1 and its gradient that of its log."""
        weight = sum(len(b["advantages"]) for b in batches) / sum(
            b["completion_mask"].sum().double() for b in batches
        )
        for batch in batches:
            for row, advantage in enumerate(batch["advantages"]):
                parts = [
                    batch[f"{p}_ids"][row][batch[f"{p}_mask"][row].bool()]
                    for p in ("prompt", "completion")
                ]
                yield (
                    -weight
                    * advantage
                    * log_probs(model, torch.cat(parts))[len(parts[0]) - 1 :].sum()
                )

    def reward(completion_ids, **_):
        return [float(sum(each) % 7) for each in completion_ids]

    rows, keywords = [{"prompt": text(n)} for n in range(8)], {"reward_funcs": reward}
    diary, words = trained(
        "GRPO", model_of(lora), rows, keywords, num_generations=3, max_completion_length=5
    )
    assert (words, diary.reports[1].snr.count) == ("rows", 6)
    check(diary, model_of(lora), losses)
