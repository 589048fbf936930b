"""The names from which a sketch's map is drawn. They are a part of its stored format."""

import json
import re
from collections.abc import Iterable

from gradvar._core.trees import Path, leaf_name

MOST_SKETCHED = 2**24  # GRADVAR_MAX_SKETCH

# What DistributedDataParallel, torch.compile and checkpoint_wrapper add to a parameter's name. A
# query is seldom sketched inside the wrappers that its model was trained in.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|_checkpoint_wrapped_module\.)+")
_INNER_WRAPPERS = re.compile(r"(?<=\.)(_orig_mod|_checkpoint_wrapped_module)\.")


def names_in_sketch(paths: Iterable[Path], root: str) -> list[str]:
    found: dict[str, Path] = {}
    for path in paths:
        keys = [
            _INNER_WRAPPERS.sub("", _WRAPPERS.sub("", key)) if isinstance(key, str) else key
            for key in path
        ]
        try:
            name = json.dumps(keys)
        except TypeError:
            raise TypeError(
                f"{leaf_name(path, root)} has a key that another process could not repeat, and a "
                "sketch depends on the keys; use strings, numbers or tuples of them"
            ) from None
        if found.setdefault(name, path) is not path:
            raise ValueError(
                f"{leaf_name(found[name], root)} and {leaf_name(path, root)} have one name in a "
                "sketch, which ignores the prefixes of PyTorch's wrappers; rename one of them"
            )
    return list(found)
