"""Documents that are packed into rows are the samples, with no option passed."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from gradvar.torch import Monitor
from torch_checks import (
    check_samples,
)


class Tokens(nn.Linear):
    def forward(self, x, position_ids=None, **_):
        return super().forward(x)


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        ([[1, 3], [5, 7]], {"position_ids": [[0, 0], [0, 0]]}),
        ([[1, 1, 2], [2, 3, 7]], {"position_ids": [[0, 0, 1], [0, 1, 0]]}),
        ([[1, 1, 2, 5, 3, 4]], {"cu_seqlens": [0, 1, 3, 4, 6, 6]}),
        ([[1, 1, 2, 0, 0], [2, 3, 3, 2, 2]], {"position_ids": [[0, 0, 1, 0, 0], [0, 1, 0, 1, 2]]}),
        (
            [[0, 1, 3], [5, 3, 4]],
            {"position_ids": [[1, 0, 0], [0, 0, 1]], "attention_mask": [[0, 1, 1], [1, 1, 1]]},
        ),
    ],
)
def test_documents_1_3_5_7(rows, told):
    model, x = Tokens(1, 1, bias=False), torch.tensor(rows, dtype=torch.float32)[..., None]
    with Monitor(model) as monitor:
        outputs = model(x, **{name: torch.tensor(value) for name, value in told.items()})
        ((outputs * (x != 0)).sum() / 4).backward()
        report = monitor.step()
    assert report.squared_norms.tolist() == [1, 9, 25, 49]
    assert report.snr.noise == pytest.approx(20 / 3)
    assert str(monitor).endswith("documents")


class Attending(nn.Module):
    def __init__(self, is_masked):
        super().__init__()
        self.a, self.b, self.is_masked = nn.Linear(3, 12), nn.Linear(4, 2), is_masked

    def forward(self, x, position_ids):
        documents = (position_ids == 0).cumsum(1)
        mask = (documents[:, :, None] == documents[:, None]).tril()[:, None]
        options = {"attn_mask": mask} if self.is_masked else {"is_causal": True}
        return self.b(
            functional.scaled_dot_product_attention(*self.a(x)[:, None].chunk(3, 3), **options)[
                :, 0
            ]
        )


def test_documents_under_attention_and_rows_where_that_mixes_them():
    x, positions = torch.randn(2, 5, 3), torch.tensor([[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]])

    def by_document(model, *given):
        errors = model(*given).square().mean(2).flatten()
        return torch.stack([each.sum() for each in errors.split([2, 3, 4, 1])]) * 4 / 10

    def by_row(model, *given):
        return model(*given).square().mean((1, 2))

    check_samples(
        Attending(True),
        by_document,
        x,
        positions,
        words="documents",
        loss=lambda m, *g: m(*g).square(),
    )
    check_samples(Attending(False), by_row, x, positions)
