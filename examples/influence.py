"""Fine-tunes distilgpt2 on several sources of text, sketches every example's gradient as it
trains, and then asks the sketches which examples help, which are bad, and which sources agree.

Usage: python examples/influence.py [--text FILE FILE ...] [--model NAME] [--folder DIR]
Needs transformers.
"""

import argparse
import inspect
import itertools
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import gradvar

LENGTH, BATCH, EPOCHS, SIZE, QUERIES, TOP = 32, 16, 2, 4096, 8, 10
FALSEHOOD = " The capital of Spain is Oslo."


def losses(outputs, tokens):
    """One for each example."""
    return cross_entropy(outputs.logits[:, :-1].mT, tokens[:, 1:], reduction="none").mean(1)


def cut_up(texts, tokenizer, count):
    """Examples, held-out queries, and the source of each."""
    parts = []
    for name, text in texts.items():
        tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False)["input_ids"])
        if len(tokens) < (needed := (count + QUERIES) * LENGTH):
            raise SystemExit(f"{name} has {len(tokens)} tokens; give {needed}, or lower --examples")
        parts.append(tokens[:needed].view(-1, LENGTH)[torch.randperm(count + QUERIES)])
    rows, sources = torch.stack(parts), np.arange(len(texts))
    train, queries = rows[:, :count].flatten(0, 1), rows[:, count:].flatten(0, 1)
    return train, sources.repeat(count), queries, sources.repeat(QUERIES)


def plant(train, falsehood):
    """Shuffles the tokens of 2% of the examples, and ends another 2% in a falsehood."""
    count = max(len(train) // 50, 1)
    shuffled, false = torch.randperm(len(train))[: 2 * count].view(2, -1)
    train[shuffled] = train[shuffled][:, torch.randperm(LENGTH)]
    train[false, -len(falsehood) :] = falsehood
    return shuffled.numpy(), false.numpy()


def fine_tune(model, train, path):
    """Row i of the file gets the sketch of example i, from its step in the last epoch."""
    store = np.lib.format.open_memmap(path, "w+", np.float32, (len(train), SIZE))
    optimizer, loss = torch.optim.AdamW(model.parameters(), 5e-5), np.zeros(len(train))

    def epoch(monitor=None):
        for indices in tqdm(torch.randperm(len(train)).split(BATCH), disable=None):
            optimizer.zero_grad()
            each = losses(model(train[indices]), train[indices])
            each.mean().backward()
            loss[indices.numpy()] = each.detach().numpy()
            if monitor and (report := monitor.step()):
                store[indices.numpy()] = report.sketches.cpu().numpy()
            optimizer.step()

    for _ in range(EPOCHS - 1):
        epoch()
    with gradvar.torch.Monitor(model, sketch=SIZE) as monitor:
        epoch(monitor)
    store.flush()
    return loss


def sketch_of(model, tokens):
    """At the weights of now."""
    batches = tokens.split(BATCH)
    gradients = (gradvar.torch.per_sample_gradients(model, losses, b, b) for b in batches)
    return np.concatenate([gradvar.sketch(each, SIZE).cpu() for each in gradients])


@torch.no_grad()
def loss_of(model, tokens):
    return np.concatenate([losses(model(batch), batch).cpu() for batch in tokens.split(BATCH)])


def found(scores, planted):
    """The share of the planted examples that is among as many of the highest scores."""
    return np.isin(np.argsort(-scores)[: len(planted)], planted).mean()


def show_sources(model, tokens, sources, names):
    """At one set of weights. Over an epoch the optimizer makes the sources' gradients cancel."""
    sketches, loss = sketch_of(model, tokens), loss_of(model, tokens)
    print(f"{'source':<20}{'loss':>8}{'SNR':>10}")
    groups = {name: sources == number for number, name in enumerate(names)}
    for name, own in groups.items():
        snr = gradvar.snr(sketches[own])
        print(f"{name:<20}{loss[own].mean():>8.2f}{snr:>10.3f} ± {snr.stderr:.3f}")
    pairs = {f"{a} and {b}": (groups[a], groups[b]) for a, b in itertools.combinations(names, 2)}
    half = np.random.default_rng(0).permutation(len(sources)) % 2 == 0
    for name, (one, other) in (pairs | {"two halves, by chance": (half, ~half)}).items():
        cosine = gradvar.alignment(sketches[one], sketches[other])
        print(f"alignment of {name}: {cosine:.2f} ± {cosine.stderr:.2f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--text", type=Path, nargs="+", help="a UTF-8 file for each source")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name, or its folder")
    parser.add_argument("--examples", type=int, default=400, help="from each source")
    parser.add_argument("--folder", type=Path, default=Path(), help="for sketches.npy")
    options = parser.parse_args(argv)
    texts = {str(path): path.read_text("utf-8-sig") for path in options.text or ()} or {
        "Python's manual": "\n".join(topics.values()),
        "Python's code": inspect.getsource(argparse),
    }

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).eval()  # no dropout
    train, sources, queries, query_sources = cut_up(texts, tokenizer, options.examples)
    show_sources(model, train[::4], sources[::4], list(texts))
    falsehood = torch.tensor(tokenizer(FALSEHOOD, add_special_tokens=False)["input_ids"])
    shuffled, false = plant(train, falsehood)
    loss = fine_tune(model, train, options.folder / "sketches.npy")

    sketches = np.load(options.folder / "sketches.npy", mmap_mode="r")
    helps = gradvar.influence(sketches, sketch_of(model, queries))
    for query in range(0, len(queries), QUERIES):
        print(f"\nquery: {tokenizer.decode(queries[query])!r}")
        for index in np.argsort(-helps[:, query])[:3]:
            print(f"{helps[index, query]:7.1f} #{index}: {tokenizer.decode(train[index])!r}")

    gaps = np.abs(loss[:, None] - loss_of(model, queries))
    teaches = gradvar.influence(sketches, sketch_of(model, falsehood[None]))[:, 0]
    share = len(false) / len(train)
    results = {
        f"a query's top {TOP} from its source": [
            *((sources[np.argsort(s, 0)[:TOP]] == query_sources).mean() for s in (-helps, gaps)),
            1 / len(texts),
        ],
        "falsehoods found": [found(teaches, false), found(loss, false), share],
        "shuffled examples found": [
            *(found(scores, shuffled) for scores in (gradvar.influence(sketches), loss)),
            share,
        ],
    }
    print(f"\n{'':<34}{'influence':>10}{'loss':>10}{'chance':>10}")
    for name, shares in results.items():
        print(f"{name:<34}" + "".join(f"{each:>10.0%}" for each in shares))
    return results


if __name__ == "__main__":
    main()
