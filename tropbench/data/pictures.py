"""Pictures that are decoded, resized and cropped only when they are needed."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from tropbench.errors import reading, require, require_range

_SAMPLED = 64
"""So many pictures decide the size and the channels, where no key does. Any other that differs is refused."""


@dataclass(frozen=True, kw_only=True)
class Framing:
    """How pictures are brought to one shape."""

    size: int | None = None
    """Resize the shorter side to size / crop, and cut a square of this size from the middle."""
    crop: float = 1.0
    squash: bool = False
    """Resize both sides alike, whatever their ratio."""
    resample: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    channels: Literal[1, 3] | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            require_range("size", self.size, 1, 4096)
        require_range("crop", self.crop, 0.1, 1)

    def framed(self, picture: Image.Image) -> Image.Image:
        if self.size is None:
            return picture
        short = math.floor(self.size / self.crop)
        sides = [short if self.squash else int(short * side / min(picture.size)) for side in picture.size]
        left, top = (round((side - self.size) / 2) for side in sides)
        resized = picture.resize((sides[0], sides[1]), Image.Resampling[self.resample.upper()])
        return resized.crop((left, top, left + self.size, top + self.size))


@dataclass(frozen=True)
class Pictures:
    """Stands in for an 8-bit tensor of (count, channels, height, width). Indexing reads."""

    sources: np.ndarray
    """Paths, or whatever else `open` takes."""
    open: Callable[[Any], Image.Image]
    framing: Framing
    each: tuple[int, ...]

    @classmethod
    def of(cls, sources: np.ndarray, open: Callable[[Any], Image.Image], framing: Framing) -> Pictures:
        places = np.unique(np.linspace(0, len(sources) - 1, _SAMPLED).astype(int))
        sample = [framing.framed(open(source)) for source in sources[places[:1] if framing.channels else places]]
        channels = framing.channels or (1 if all(map(_is_grey, sample)) else 3)
        pictures = cls(sources, open, framing, (channels, *sample[0].size[::-1]))
        for source, picture in zip(sources[places], sample, strict=False):
            pictures._checked(source, picture)
        return pictures

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sources), *self.each)

    def __len__(self) -> int:
        return len(self.sources)

    def numel(self) -> int:
        return math.prod(self.shape)

    def subset(self, index: Any) -> Pictures:
        return replace(self, sources=self.sources[np.asarray(index) if isinstance(index, Tensor) else index])

    def __getitem__(self, index: Any) -> Tensor:
        rows = torch.arange(len(self))[index]
        pixels = np.empty((rows.numel(), *self.each), np.uint8)

        def read(place: int, source: Any) -> None:
            pixels[place] = self._checked(source, self.framing.framed(self.open(source)))

        # Pillow lets go of the interpreter's lock, which pays once a picture is more than a few pixels.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            mapping: Any = pool.map if self.framing.size else map
            list(mapping(read, range(len(pixels)), self.sources[rows.flatten().numpy()]))
        return torch.from_numpy(pixels).view(*rows.shape, *self.each)

    def _checked(self, source: Any, picture: Image.Image) -> np.ndarray:
        size = picture.size[::-1]
        require(size == self.each[1:], f"{source} is {size} pixels, but others are {self.each[1:]}: set data.size")
        if self.each[0] == 3:
            return np.asarray(picture.convert("RGB")).transpose(2, 0, 1)
        is_meant = self.framing.channels or _is_grey(picture)
        require(is_meant, f"{source} is in colour, but others are grey: set data.channels to 3 or 1")
        return np.asarray(picture.convert("L"))[None]


def open_file(path: str) -> Image.Image:
    """Upright, opaque and 8-bit."""
    with reading(Path(path), "image"), Image.open(path) as opened:
        # A phone's JPEG may carry a preview as a second frame.
        is_single = opened.format == "MPO" or not getattr(opened, "is_animated", False)
        require(is_single, f"{path} holds several frames: save the one that you mean")
        picture = ImageOps.exif_transpose(opened)
        if picture.mode[0] in "IF":
            # Pillow would clip deep grey at 255, not scale it.
            values = np.asarray(picture) / (1 if picture.mode == "F" else 65535)
            require(values.min() >= 0 and values.max() <= 1, f"{path} has pixels beyond 16 bits, or floats beyond 1")
            return Image.fromarray((255 * values).round().astype(np.uint8))
        if picture.has_transparency_data:
            picture = picture.convert("RGBA")
            require(
                np.asarray(picture.getchannel("A")).min() == 255,
                f"{path} has transparent pixels: save it on a background",
            )
        return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")


def open_row(pixels: Tensor, row: int) -> Image.Image:
    return Image.fromarray(pixels[row].permute(1, 2, 0).squeeze(2).numpy())


def _is_grey(picture: Image.Image) -> bool:
    colours = np.asarray(picture)
    return colours.ndim == 2 or bool((colours == colours[..., :1]).all())
