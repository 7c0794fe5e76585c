"""The GPUs that the benchmarks know. They have the same SMs, and differ in their memory."""

from __future__ import annotations

import jax
from absl import app

BANDWIDTHS = {"h100": 3.35e12, "h200": 4.8e12}  # Bytes a second, by the SXM parts' data sheets.


def present() -> str:
    """This machine's key in `BANDWIDTHS`."""
    kind = jax.devices()[0].device_kind
    for name in BANDWIDTHS:
        if name in kind.lower():
            return name
    raise app.UsageError(f"This benchmark needs an H100 or an H200, and the device is {kind!r}.")
