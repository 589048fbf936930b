"""The arrays in a pickle, read without running anything that it names.

PyTorch's `weights_only` reads no defaultdict and no protocol but 2, and one foreign object spoils
the file. Here every class or function that a pickle names becomes a record of how it was used.
Nothing is imported or called for it. Afterwards the records of arrays are made into arrays.
"""

import math
import pickle
import sys
from numbers import Number
from typing import IO, Any, NamedTuple, Self

import numpy as np


class _Record:
    name: str
    arguments: tuple[Any, ...]
    contents: dict[Any, Any]
    appended: list[Any]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.contents, self.appended, self.state = arguments, {}, [], None
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def append(self, value: Any) -> None:
        self.appended.append(value)


class Unpickler(pickle.Unpickler):
    """With `load`, this makes the module a `pickle_module` for torch.load."""

    def find_class(self, module: str, name: str) -> type[_Record]:
        return type("Pickled", (_Record,), {"name": f"{module}.{name}"})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


class Foreign(NamedTuple):
    """What is neither an array nor a container."""

    name: str


def _numpy_array(data: Any, dtype: _Record, shape: tuple[int, ...], is_fortran: bool) -> Any:
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if isinstance(data, list):  # of objects
        return plain(data[0] if not shape else data if len(shape) == 1 else Foreign("object array"))
    if isinstance(data, _Record):  # protocol 2 has no bytes
        data = data.arguments[0].encode("latin1") if data.arguments else b""
    if getattr(code, "name", "") == "ml_dtypes.bfloat16":
        code = "V2"
    elif not isinstance(code, str) or code[0] not in "fiubc":
        return Foreign("array of a dtype that is no number")
    values = np.frombuffer(data, np.dtype(code).newbyteorder(byte_order), math.prod(shape))
    return values.reshape(shape, order="F" if is_fortran else "C")


def _made(record: _Record) -> Any:
    library, function = record.name.partition(".")[0], record.name.rpartition(".")[2]
    match library, function, record.arguments:
        case "torch", "_rebuild_tensor_v2", (storage, offset, shape, strides, _, _, *metadata):
            tensor = sys.modules["torch"].empty(0, dtype=storage.dtype)
            tensor.set_(storage, offset, shape, strides)
            return -tensor if metadata and metadata[0].get("neg") else tensor
        case "torch", "_rebuild_parameter" | "_rebuild_parameter_with_state", (data, *_):
            return plain(data)
        case "torch", "_rebuild_from_type_v2", (rebuild, _, arguments, _):  # it has attributes
            return _made(rebuild(*arguments))
        case "numpy", "_reconstruct", _ if len(record.state) == 5:  # a masked one has more
            _, shape, dtype, is_fortran, data = record.state
            return _numpy_array(data, dtype, shape, is_fortran)
        case "numpy", "_frombuffer", (data, dtype, shape, "C" | "F" as order):
            return _numpy_array(data, dtype, shape, order == "F")
        case "numpy", "scalar", (dtype, data):
            return _numpy_array(data, dtype, (), False)
    is_empty = function == "defaultdict" or (function == "OrderedDict" and not record.arguments)
    if record.contents or record.appended or is_empty:
        return plain(record.appended or record.contents)
    return Foreign(record.name)


def plain(value: Any) -> Any:
    """What `load` gave, as dicts, lists, arrays, tensors, None and `Foreign`."""
    if isinstance(value, _Record):
        return _made(value)
    if isinstance(value, dict):
        return {
            str(plain(key)) if isinstance(key, _Record) else key: plain(child)
            for key, child in value.items()
        }
    if isinstance(value, Number) or (_is_array(value) and np.size(value)):
        return np.array(value)
    if type(value) in (list, tuple):
        return [plain(child) for child in value]
    return value if value is None or isinstance(value, Foreign) else Foreign(type(value).__name__)


def _is_array(value: Any) -> bool:
    """Whether it is a rectangular nest of Python's own numbers."""
    if type(value) not in (list, tuple):
        return False
    is_nest = all(map(_is_array, value)) and len({*map(np.shape, value)}) == 1
    return is_nest or all(isinstance(each, Number) for each in value)
