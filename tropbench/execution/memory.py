"""How torch asks the system for memory. Nothing here imports torch, which reads the setting only once."""

import os
from pathlib import Path


def prefer_huge_pages() -> None:
    """A large tensor's memory is faulted in anew at every step, which in small pages takes a tenth of the time."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # Elsewhere torch would warn.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
