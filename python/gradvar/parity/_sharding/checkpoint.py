"""A ledger's file. docs/clusters.md describes the format."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

from gradvar._core import write_atomically
from gradvar.parity._sharding.ledger import Ledger

FORMAT = "gradvar parity checkpoint"
VERSION = 1

_MAX_BYTES = 2**24  # far above any real one: a wrong path may name a huge file
# A float among the settings is a measurement, which other hardware rounds differently.
_MEASUREMENT_TOLERANCE = 1e-4


def checkpoint_path(value: Any) -> Path:
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"checkpoint must be a path or None, not {value!r}")
    # Resolved, because renaming a file onto a link would replace the link.
    path = Path(os.path.realpath(os.fsdecode(value)))
    if path.exists() and not path.is_file():
        raise ValueError(f"checkpoint {path} is a folder or a device; name a file")
    return path


def _digest(content: Any) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _agree(stored: Any, wanted: Any) -> bool:
    if isinstance(stored, float) and isinstance(wanted, float):
        return math.isclose(stored, wanted, rel_tol=_MEASUREMENT_TOLERANCE)
    return bool(stored == wanted)


class Checkpoint:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self._path, self._settings = path, settings

    def load(self) -> Ledger:
        """What the file holds; an empty ledger if there is no file."""
        try:
            with self._path.open("rb") as file:
                text = file.read(_MAX_BYTES)
        except FileNotFoundError:
            return Ledger()
        except OSError as error:
            raise self._failure("read", error) from None
        content = self._verified(text)
        stored, wanted = content["settings"], self._settings
        for name in {**wanted, **stored}:
            if not _agree(stored.get(name), wanted.get(name)):
                raise self._refusal(
                    f"is from other settings: its {name} is {stored.get(name)!r}, "
                    f"and this run's is {wanted.get(name)!r}"
                )
        return Ledger(
            content["summed"],
            tuple(content["totals"]),
            {int(shard): tuple(values) for shard, values in content["waiting"].items()},
            frozenset(content["backends"]),
        )

    def save(self, ledger: Ledger) -> None:
        """Whenever the process or the machine dies, the file is the old one or the new one."""
        content = {
            "format": FORMAT,
            "version": VERSION,
            "settings": self._settings,
            "summed": ledger.summed,
            "totals": ledger.totals,
            "waiting": {str(shard): values for shard, values in ledger.waiting.items()},
            "backends": sorted(ledger.backends),
        }
        text = json.dumps({**content, "sha256": _digest(content)}, indent=1) + "\n"
        try:
            if self._path.exists():
                self._path.open("r+b").close()  # a rename would ignore its write protection
            write_atomically(self._path, text.encode())
        except OSError as error:
            raise self._failure("written", error) from None

    def _verified(self, text: bytes) -> dict[str, Any]:
        try:
            content = json.loads(text)
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise self._refusal("is damaged, or is not a checkpoint")
        if content.get("version") != VERSION:
            raise self._refusal(
                f"has version {content.get('version')!r}, and this gradvar reads version {VERSION}"
            )
        if content.pop("sha256", None) != _digest(content):
            raise self._refusal("is damaged: its checksum is wrong")
        return content

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"checkpoint {self._path} {reason}. It is left as it is; "
            "give another path, or delete it to start afresh"
        )

    def _failure(self, verb: str, error: OSError) -> OSError:
        return type(error)(
            f"checkpoint {self._path} cannot be {verb}: {error.strerror or error}; "
            "name a file in an existing folder that you can write to"
        )
