"""The back ends that the `backend` fixture goes through."""

from dataclasses import dataclass

import pytest

CPUS = ["avx512", "avx2", "baseline"]
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("native", "cupy")]
BACKENDS = [*CPUS, "emulator", *GPUS]


def only(backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


@dataclass
class Backend:
    name: str
    device: str

    @property
    def label(self):
        return f"{self.device}:{self.name}"
