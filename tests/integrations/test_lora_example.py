import runpy
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("peft")

EXAMPLE = Path(__file__).parents[2] / "examples/lora.py"


def test_with_a_tiny_local_model():
    words = ["?", "the", "a", "is", "of", "object"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=12, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    main = runpy.run_path(str(EXAMPLE))["main"]

    callback = main(["--model", "tiny", "--steps", "7"])
    history = callback.monitor.history
    assert history["step"] == [2, 4, 6]  # the first matrices have no second moment before that
    assert (history["batch_size"], history["tokens"]) == ([16] * 3, [16 * 32] * 3)
    assert len(callback.report.parameters) == 4  # A and B of each layer
    assert Path("lora.png").read_bytes().startswith(b"\x89PNG")

    Path("short.txt").write_text("the object is")
    with pytest.raises(SystemExit, match="--text has 3 tokens"):
        main(["--model", "tiny", "--text", "short.txt"])
