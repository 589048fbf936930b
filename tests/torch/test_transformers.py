"""Models of the Transformers library, small and with random weights."""

import pytest
import torch

from gradvar.torch import Monitor
from torch_checks import assert_report, check_model, looped, perturbed, squared_error

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
GPT2 = {**TEXT, **TOKENS, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "n_positions": 16}
EXPERTS = {
    **TEXT,
    **TOKENS,
    "intermediate_size": 24,
    "num_key_value_heads": 1,
    "num_local_experts": 8,
}
BERT = {
    **TEXT,
    "intermediate_size": 24,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
}


def built(family, head, settings, **options):
    config = getattr(transformers, f"{family}Config")(**settings)
    return perturbed(getattr(transformers, f"AutoModelFor{head}").from_config(config, **options))


def padded(samples, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (samples, 1))
    return {"input_ids": torch.randint(2, 50, mask.shape) * mask, "attention_mask": mask.long()}


def check_changing_batches(model, oracle=None, variance=False):
    """No hook of the user's sees a second backward pass, whatever the shapes and the data."""
    passes = []
    with Monitor(model, variance=variance) as monitor:
        for samples, length in [(4, 6), (4, 6), (4, 9), (5, 5), (2, 3), (20, 4)]:
            inputs = padded(samples, length)
            expected = looped(oracle or model, inputs)
            handle = model.get_input_embeddings().weight.register_hook(passes.append)
            squared_error(model(**inputs)).mean().backward()
            handle.remove()
            assert_report(monitor.step(), expected, variance)
            assert set(monitor.routes.values()) == {"factors"}
    assert len(passes) == 6


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_gpt2_with_a_new_length_each_step(attention):
    check_changing_batches(built("GPT2", "CausalLM", GPT2, attn_implementation=attention))


@pytest.mark.parametrize(("family", "settings"), [("GPT2", GPT2), ("Bert", BERT)])
def test_sequence_classifiers(family, settings):
    check_changing_batches(built(family, "SequenceClassification", settings))


@pytest.mark.slow
@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("variance", [False, True])
def test_a_mixture_of_experts(experts, variance):
    model = built("Mixtral", "CausalLM", EXPERTS, experts_implementation=experts)
    # The grouped product takes no float64.
    oracle = built("Mixtral", "CausalLM", EXPERTS, experts_implementation="eager")
    oracle.load_state_dict(model.state_dict())
    check_changing_batches(model, oracle, variance)


@pytest.mark.parametrize("length", [4, 6])
def test_t5_and_its_position_bias(length):
    sizes = {
        "vocab_size": 50,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 24,
        "num_layers": 2,
        "num_heads": 4,
    }
    model = built("T5", "Seq2SeqLM", {**sizes, "dropout_rate": 0, "decoder_start_token_id": 0})
    inputs = {**padded(4, length), "decoder_input_ids": torch.randint(50, (4, 4))}
    check_model(model, inputs)
    expected = looped(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with Monitor(model) as monitor:
        squared_error(model(**inputs)).mean().backward()
        assert_report(monitor.step(), expected, False)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "ViT",
            {
                "patch_size": 4,
                "hidden_size": 8,
                "num_attention_heads": 2,
                "num_hidden_layers": 1,
                "intermediate_size": 8,
            },
        ),
        (
            "Swin",
            {
                "patch_size": 2,
                "embed_dim": 4,
                "depths": [2, 1],
                "num_heads": [2, 2],
                "window_size": 2,
                "drop_path_rate": 0,
            },
        ),
        ("ConvNext", {"patch_size": 2, "num_stages": 2, "hidden_sizes": [4, 6], "depths": [1, 1]}),
    ],
)
def test_image_classifiers(family, settings):
    model = built(family, "ImageClassification", {**settings, "image_size": 8, "num_labels": 4})
    check_model(model, torch.randn(4, 3, 8, 8), tolerance=1e-3)
