"""The GPUs that the benchmarks know. They have the same SMs, and differ in their memory."""

from __future__ import annotations

import jax
from absl import app

BANDWIDTHS = {"h100": 3.35e12, "h200": 4.8e12}  # Bytes a second, by the SXM parts' data sheets.
_KINDS = {"NVIDIA H100 80GB HBM3": "h100", "NVIDIA H200": "h200"}


def present() -> str:
    """This machine's key in `BANDWIDTHS`."""
    kind = jax.devices()[0].device_kind
    if kind not in _KINDS:
        raise app.UsageError(f"This benchmark needs one of {[*_KINDS]}; the device is {kind!r}.")
    return _KINDS[kind]
