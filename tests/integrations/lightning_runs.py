"""Runs of the real Lightning Trainer, on modules that call their layers in different ways."""

import lightning
import torch
from torch import nn
from trainer_checks import Diary


def errors(outputs, y):
    return (outputs - y).square().mean()


def own_forward(self, x, y):
    return errors(self(x), y)


def one_submodule(self, x, y):
    return errors(self.encoder(x)[:, :2], y)


def chained(self, x, y):
    hidden = self.encoder(x)
    return errors(self.decoder(hidden.tanh()), y) + hidden.square().mean()


STYLES = {
    own_forward: ("encoder", "decoder", "gain"),
    one_submodule: ("encoder",),
    chained: ("encoder", "decoder"),
}


class Module(lightning.LightningModule):
    """`loss(self, x, y)` is a mean over samples."""

    def __init__(self, loss=chained, members=None, optimizer=torch.optim.Adam):
        super().__init__()
        torch.manual_seed(0)
        parts = {
            "encoder": nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6)),
            "decoder": nn.Linear(6, 2),
            "gain": nn.Parameter(torch.tensor([0.5, 2.0])),
            "positions": nn.Embedding(3, 6),
            "cell": nn.Linear(6, 6),
        }
        for name in members or STYLES.get(loss, STYLES[chained]):
            setattr(self, name, parts[name])
        self.loss, self.optimizer = loss, optimizer

    def forward(self, x):
        return self.gain * self.decoder(self.encoder(x))

    def training_step(self, batch, index):
        return self.loss(self, *batch)

    def validation_step(self, batch, index):
        self.log("validation", self.loss(self, *batch))

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=0.02)


def loader(shape=(5,)):
    """With 4 batches to a step, an epoch ends with a group of 3 + 2 samples."""
    generator = torch.Generator().manual_seed(1)
    x, y = (torch.randn(17, *shape[:-1], n, generator=generator) for n in (shape[-1], 2))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y + 3), batch_size=3)


class Noting(lightning.Callback):
    def __init__(self, callback):
        self.diary, self.callback = Diary(), callback

    def on_train_batch_start(self, trainer, module, batch, index):
        self.step = trainer.global_step
        self.diary.note_batch(self.step, module, batch)
        self.diary.note_scales(self.step, module, trainer.optimizers[0])

    def on_train_batch_end(self, *_):
        self.diary.note_report(self.step, self.callback)


def trainer_for(callback, others=(), **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "accumulate_grad_batches": 4,
        "gradient_clip_val": 0.05,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    noting = Noting(callback)
    callbacks = [each for each in (callback, noting, *others) if each]
    trainer = lightning.Trainer(callbacks=callbacks, **defaults | options)
    trainer.diary = noting.diary
    return trainer


def fitted(make, callback, shape=(5,), resume=None, **options):
    trainer = trainer_for(callback, **options)
    trainer.fit(make(), loader(shape), loader(shape), ckpt_path=resume)
    return trainer


def check(trainer, make, steps, **options):
    def expected(step):
        return trainer.diary.gradients(step, make(), lambda m, sample: m.loss(m, *sample))

    trainer.diary.check(steps, expected, **options)
