import runpy
from pathlib import Path

import numpy as np
import pytest

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLE = Path(__file__).parents[2] / "examples/influence.py"


def test_with_a_tiny_local_model(capsys):
    sources = {name: [f"{name}{n}" for n in range(20)] for name in "abc"}
    words = ["?", "The", "capital", "of", "Spain", "is", "Oslo."]
    for name, own in sources.items():
        words += own
        Path(name).write_text(" ".join(np.random.default_rng(0).choice(own, 2000)))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    main = runpy.run_path(str(EXAMPLE))["main"]

    results = main(["--model", "tiny", "--text", *sources, "--examples", "48"])
    assert results["a query's top 10 from its source"][0] > 0.8
    assert results["falsehoods found"][0] == 1
    stored = np.load("sketches.npy")
    assert stored.shape == (144, 4096)
    assert stored.any(1).all()
    assert "alignment of b and c" in capsys.readouterr().out

    with pytest.raises(SystemExit, match="a has 2000 tokens"):
        main(["--model", "tiny", "--text", "a"])
