"""How many tokens a call of the model has."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradvar.torch._capture.loss.documents import IGNORED_LABEL
from gradvar.torch._capture.sample_index import Ids

_NO_TOKENS = "attention_mask", "labels", "position_ids", "token_type_ids"


def token_table(model: nn.Module) -> nn.Embedding | None:
    return next((each for each in model.modules() if isinstance(each, nn.Embedding)), None)


def tokens_of(
    named: Mapping[str, Any], first: Tensor, samples: Ids | None, table: nn.Embedding | None
) -> Tensor | int | None:
    """Less padding. None unless the call is on token ids. A count on a device stays there.

    `named` are the call's arguments, and `samples` has each token's, if rows are packed.
    """
    ids = named.get("input_ids")
    if not isinstance(ids, Tensor):
        is_other = any(named.get(name) is first for name in _NO_TOKENS)
        if table is None or is_other or (first.ndim < 2 and samples is None):
            return None
        ids = first
    if ids.dtype not in (torch.int32, torch.int64):
        return None
    if ids.is_nested:
        return ids.numel()
    if samples is not None and samples.shape == ids.shape:
        return int((samples >= 0).sum())
    alike = {
        name: value
        for name, value in named.items()
        if isinstance(value, Tensor) and not value.is_nested and value.shape == ids.shape
    }
    if "attention_mask" in alike:
        return alike["attention_mask"].count_nonzero()
    for name, value in alike.items():
        if str(name).endswith("key_padding_mask"):  # PyTorch's own layers mark the padding
            return ids.numel() - value.count_nonzero()
    if table is not None and table.padding_idx is not None:
        return ids.ne(table.padding_idx).count_nonzero()
    if alike.get("labels", ids) is not ids:  # those before a row's last label are a prompt
        return alike["labels"].ne(IGNORED_LABEL).flip(-1).cumsum(-1).count_nonzero()
    return ids.numel()
