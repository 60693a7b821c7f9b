"""Atomic writes, strict JSON, and the version of the stored formats."""

import io
import json
import math
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tropbench.errors import require

FORMAT = 1


def require_known_format(found: object, path: Path) -> None:
    require(isinstance(found, int), f"{path} was not written by tropbench: it has no format number")
    require(
        found == FORMAT, f"{path} has format {found}, but this tropbench reads {FORMAT}: upgrade tropbench"
    )


def write_atomically(path: Path, content: bytes | str) -> None:
    """Readers see the old file or the whole new one, even after a kill or on a full disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON: an infinite or undefined figure becomes null."""
    write_atomically(path, json.dumps(_strict(value), indent=2, allow_nan=False) + "\n")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_atomically(path, buffer.getvalue())


def _strict(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
