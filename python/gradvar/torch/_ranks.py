"""Which ranks a monitor merges.

Unless it is told, it merges all if each has such a monitor, and otherwise keeps to its own. They
find that out through the key-value store that started them, since a collective that one rank leaves
out would hang the rest, or meet the training's own.
"""

import time
import warnings
from typing import Any

import torch.distributed as dist

from gradvar.torch._parallel import is_distributed

# In seconds, once. A reduction of the gradients comes just before, so ranks are seldom far apart.
_WAIT_FOR_A_MONITOR, _WAIT_FOR_ITS_STEP = 5.0, 30.0
_BACKWARD, _STEP = "backward", "step"


class _Meeting:
    """All ranks that come to it leave with the same answer. Later monitors get a further round."""

    def __init__(self, place: str) -> None:
        self._store, self._counter = dist.group.WORLD.get_group_store(), f"gradvar/{place}"  # type: ignore[union-attr]

    def _round(self) -> int:
        return int(self._store.compare_set(self._counter, "", "0"))

    def announce(self) -> None:
        self._store.set(f"{self._counter}/{self._round()}/{dist.get_rank()}", "")

    def have_all_come(self) -> bool:
        self.announce()
        store, size, number = self._store, dist.get_world_size(), self._round()
        prefix, start = f"{self._counter}/{number}", time.monotonic()
        is_last, is_expected = store.add(f"{prefix}/arrived", 1) == size, False
        while not is_last and not store.check([f"{prefix}/answer"]):
            waited = time.monotonic() - start
            if waited > _WAIT_FOR_A_MONITOR and not is_expected:
                is_expected = store.check([f"{prefix}/{rank}" for rank in range(size)])
            if waited > (_WAIT_FOR_ITS_STEP if is_expected else _WAIT_FOR_A_MONITOR):
                break
            time.sleep(1e-3 + waited / 10)
        # The first answer stands.
        answer = store.compare_set(f"{prefix}/answer", "", "all" if is_last else "some")
        store.compare_set(self._counter, str(number), str(number + 1))
        if is_expected and answer != b"all":
            warnings.warn(
                f"every rank has a Monitor, but not all came to step() in {_WAIT_FOR_ITS_STEP:.0f} "
                "s, so this one measures its own rank alone. Pass distributed=False to ask for "
                "that, or torch.distributed.group.WORLD to wait for all",
                stacklevel=1,
            )
        return bool(answer == b"all")


class Ranks:
    """`given` is the Monitor's `distributed`. Only monitors of equal `settings` meet."""

    def __init__(self, given: Any, settings: str) -> None:
        self._given, self._settings, self.is_default = given, settings, given is True
        self._answers: dict[str, bool] = {}
        self._is_announced = False

    @property
    def _may_meet(self) -> bool:
        return self.is_default and is_distributed() and dist.get_world_size() > 1

    @property
    def is_alone(self) -> bool:
        """Whether it has looked for the others in vain."""
        return not all(self._answers.values())

    def announce(self) -> None:
        """From now on, a rank that comes first waits longer for this one."""
        if self._may_meet and not self._is_announced:
            self._is_announced = True
            for place in (_BACKWARD, _STEP):
                _Meeting(f"{place}/{self._settings}").announce()

    def _group(self, place: str | None) -> Any:
        if not self._may_meet:
            return None if self.is_default else self._given or None
        if place and place not in self._answers and not self.is_alone:
            self._answers[place] = _Meeting(f"{place}/{self._settings}").have_all_come()
        return None if self.is_alone else dist.group.WORLD

    def in_backward(self, is_sharded: bool) -> Any:
        """The process group, or None. Only a sharded model has to know it for sure by now."""
        self.announce()
        return self._group(_BACKWARD if is_sharded else None)

    def in_step(self) -> Any:
        return self._group(_STEP)
