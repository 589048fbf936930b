"""What every figure needs."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from gradvar._core.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def empty_figure(size: tuple[float, float]) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise ImportError("plots need Matplotlib: pip install matplotlib") from None
    return Figure(figsize=size, dpi=150, layout="constrained")


def new_figure(path: Path, size: tuple[float, float] = (6.4, 4.2)) -> "Figure":
    """An empty figure that can be saved to `path`. Call it before the work, to fail early."""
    figure = empty_figure(size)
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise ValueError(f"cannot plot to {path}: end its name with .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"cannot plot to {path}: there is no folder {path.parent}")
    return figure


def save_figure(figure: "Figure", path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix.lower().removeprefix("."))
    try:
        write_atomically(path.resolve(), image.getvalue())  # a rename would replace a link
    except OSError as error:
        raise type(error)(f"cannot plot to {path}: {error.strerror or error}") from None
