"""Which ranks a monitor merges.

Unless it is told, it merges all if each has such a monitor, and otherwise keeps to its own. They
find that out through the key-value store that started them, since a collective that one rank leaves
out would hang the rest, or meet the training's own.
"""

import contextlib
import time
import warnings
from collections import Counter
from typing import Any

import torch.distributed as dist

from gradvar.torch._parallel import is_distributed

# In seconds, once. A reduction of the gradients comes just before, so ranks are seldom far apart.
_WAIT_FOR_A_MONITOR, _WAIT_FOR_ITS_STEP = 5.0, 30.0

_announced = Counter[str]()  # this process's monitors that are yet to meet, by their key


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store()


def _have_all_come(place: str, announcements: list[str]) -> bool:
    """All ranks that come leave with the same answer. Later monitors get a further round."""
    store, start = _store(), time.monotonic()
    number = int(store.compare_set(place, "", "0"))
    arrived, answer = f"{place}/{number}/arrived", f"{place}/{number}/answer"
    is_last, is_expected = store.add(arrived, 1) == dist.get_world_size(), False
    while not is_last and not store.check([answer]):
        waited = time.monotonic() - start
        if waited > _WAIT_FOR_A_MONITOR and not is_expected:
            is_expected = store.check(announcements)
        if waited > (_WAIT_FOR_ITS_STEP if is_expected else _WAIT_FOR_A_MONITOR):
            break
        time.sleep(1e-3 + waited / 10)
    # The first answer stands.
    are_all = store.compare_set(answer, "", "all" if is_last else "some") == b"all"
    store.compare_set(place, str(number), str(number + 1))
    if is_expected and not are_all:
        warnings.warn(
            f"every rank has a Monitor, but not all came to step() in {_WAIT_FOR_ITS_STEP:.0f} s, "
            "so this one measures its own rank alone. Pass distributed=False to ask for that, or "
            "torch.distributed.group.WORLD to wait for all",
            stacklevel=1,
        )
    return bool(are_all)


class Ranks:
    """`given` is the Monitor's `distributed`. Only monitors of equal `settings` meet."""

    def __init__(self, given: Any, settings: str) -> None:
        self._given, self._prefix, self.is_default = given, f"gradvar/{settings}", given is True
        self._answers: dict[str, bool] = {}
        self._key: str | None = None  # empty once it is withdrawn

    @property
    def _may_meet(self) -> bool:
        return self.is_default and is_distributed() and dist.get_world_size() > 1

    @property
    def is_alone(self) -> bool:
        """Whether it has looked for the others in vain."""
        return not all(self._answers.values())

    def announce(self) -> None:
        """From now on, a rank that comes first waits longer for this one."""
        if self._key is None and self._may_meet:
            self._key = f"{self._prefix}/{dist.get_rank()}"
            _announced[self._key] += 1
            _store().set(self._key, "")

    def withdraw(self) -> None:
        key, self._key = self._key, ""
        if key:
            _announced[key] -= 1
            if not _announced[key] and is_distributed():
                with contextlib.suppress(RuntimeError):  # the store's own rank may have ended
                    _store().delete_key(key)

    def _group(self, place: str | None) -> Any:
        if not self._may_meet:
            return None if self.is_default else self._given or None
        self.announce()
        if place and place not in self._answers and not self.is_alone:
            announcements = [f"{self._prefix}/{rank}" for rank in range(dist.get_world_size())]
            self._answers[place] = _have_all_come(f"{self._prefix}/{place}", announcements)
        return None if self.is_alone else dist.group.WORLD

    def in_backward(self, is_sharded: bool) -> Any:
        """The process group, or None. Only a sharded model has to know it for sure by now."""
        return self._group("backward" if is_sharded else None)

    def in_step(self) -> Any:
        group = self._group("step")
        if self._answers:
            self.withdraw()
        return group
