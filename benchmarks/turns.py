"""Lets processes compile at the same time, and then gives each the GPU alone to time on."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pathlib
import tempfile
from collections.abc import Iterator

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_FILE = pathlib.Path(tempfile.gettempdir(), f"jtile-benchmarks-{os.getuid()}.lock")


@contextlib.contextmanager
def _locked(mode: int) -> Iterator[None]:
    with _FILE.open("w") as file:
        fcntl.flock(file, mode)
        yield


def compiling() -> contextlib.AbstractContextManager[None]:
    """XLA runs kernels as it compiles, to choose among them."""
    return _locked(fcntl.LOCK_SH)


def timing() -> contextlib.AbstractContextManager[None]:
    return _locked(fcntl.LOCK_EX)
