"""Two ranks, which check the trainer that is named, and give the cases that passed."""

import sys
import warnings
from functools import partial
from types import SimpleNamespace

from trainer_checks import assert_same_weights, gathered

import ranks

warnings.filterwarnings("error", "gradvar logs nothing|.*slow route")


def tokens_in(diary, step):
    """The rows have no mask. BERT's table has a padding row, which none of them reads."""
    labels = [row for batch in diary.batches[step] for row in batch["labels"]]
    return sum(int((row >= 0).nonzero().max()) + 1 if row.ndim else 7 for row in labels)


def with_transformers():
    import transformers
    import transformers_runs as runs
    from accelerate import state

    from gradvar.integrations.transformers import MonitorCallback

    runs.llama(), runs.bert()  # which imports their code
    ranks.fork(2)
    tokens, classes = (
        (runs.llama, runs.texts, runs.by_tokens),
        (runs.bert, runs.classes, runs.by_class),
    )
    for name, (make, rows, expected) in {"tokens": tokens, "classes": classes}.items():
        for is_shared in (True, False):
            options = {"average_tokens_across_devices": is_shared, "ddp_backend": "gloo"}
            both = [
                runs.trainer_for(make(), rows(34), callback, num_train_epochs=1, **options)
                for callback in (MonitorCallback(every=1, optimizer=False), None)
            ]
            for trainer in both:
                trainer.train()
            assert both[0].diary.reports[0].snr.count == 24
            assert both[0].diary.reports[0].tokens == sum(gathered(tokens_in(both[0].diary, 0)))
            both[0].diary.check([0, 1], partial(expected, both[0]))
            assert_same_weights(both[0].model, both[1].model)
            yield name, is_shared

    if transformers.__version__ < "5":  # whose Trainer cannot shard on a CPU
        return
    # Accelerate shards on any kind of device but the CPU, so the CPU is listed as one of them.
    kinds = dict(state.DistributedType.__members__)
    state.DistributedType = SimpleNamespace(**kinds | {"MULTI_HPU": kinds["MULTI_CPU"]})
    options = {"fsdp": True, "fsdp_config": {"version": 2}, "ddp_backend": "gloo"}
    trainer = runs.trainer_for(
        runs.llama(), runs.texts(34), MonitorCallback(every=1), num_train_epochs=1, **options
    )
    trainer.train()
    assert all(hasattr(each, "placements") for each in trainer.model.parameters())
    trainer.diary.check([1], partial(runs.by_tokens, trainer), scaled=True)
    yield "sharded"


def with_lightning():
    import lightning_runs as runs
    from lightning.pytorch import strategies
    from torch.distributed.fsdp import fully_shard

    from gradvar.integrations.lightning import MonitorCallback

    ranks.fork(2)
    for style in runs.STYLES:
        make = partial(runs.Module, style)
        options = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2, "max_epochs": 1}
        both = [
            runs.fitted(make, each, **options)
            for each in (MonitorCallback(every=1, optimizer=False), None)
        ]
        assert [report.snr.count for report in both[0].diary.reports.values()] == [12, 6]
        runs.check(both[0], make, [0, 1])
        assert_same_weights(both[0].lightning_module, both[1].lightning_module)
        yield style.__name__

    if not hasattr(strategies, "ModelParallelStrategy"):  # before Lightning 2.3
        return

    class Sharded(runs.Module):
        def configure_model(self):
            for layer in (self.encoder, self.decoder):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    strategy = strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    options |= {"strategy": strategy, "gradient_clip_val": None}
    runs.check(
        runs.fitted(Sharded, MonitorCallback(every=1), **options), runs.Module, [1], scaled=True
    )
    yield "sharded"


cases = {"transformers": with_transformers, "lightning": with_lightning}[sys.argv[1]]
ranks.finish(list(cases()))
