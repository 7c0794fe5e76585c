"""Backends: their names, the default in force, and the GPU that plans are made for."""

from __future__ import annotations

import contextlib
import re
import typing
from collections.abc import Iterator
from typing import Any, Literal

import jax

from pallas_kernels.space.device import Device

type Backend = Literal["hopper", "tpu", "interpret", "xla"]

_NAMES = typing.get_args(Backend.__value__)
_HOPPER_KINDS = re.compile(r"\bG?H(100|200|800|20)(?!\d)")  # Virtual GPUs add letters: H100XM-80C.
_default = jax.make_user_context(None)


def _check(call: str, name: Backend | None) -> None:
    if name is not None and name not in _NAMES:
        raise ValueError(f"{call}: unknown backend {name!r}; choose None or one of {_NAMES}.")


@contextlib.contextmanager
def use_backend(name: Backend | None) -> Iterator[None]:
    """Sets the backend of the jtile calls in a block of code that name none. `jax.jit` retraces.

    Args:
        name: "hopper" (Mosaic GPU), "tpu" (Pallas), "interpret" (that same kernel, interpreted),
            "xla" (the plain-JAX definition), or None: hopper on a Hopper GPU and xla elsewhere.
    """
    _check("use_backend", name)
    with _default(name):
        yield


def resolve(call: str, name: Backend | None) -> Backend | None:
    """The backend that a call names, or else the one in force."""
    _check(call, name)
    return name or _default.value


def gpu(mesh: Any) -> Device | str:
    """The Hopper GPU that a program on `mesh` would run on, or the name of some other GPU.

    Where no GPU is known, a program that is lowered for CUDA is taken to be for an H100 SXM.
    """
    abstract = mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    if abstract is not None and abstract.platform in ("gpu", "cuda"):
        kind = abstract.device_kind
        return (
            Device(kind, abstract.num_cores or Device.sms) if _HOPPER_KINDS.search(kind) else kind
        )
    if jax.default_backend() != "gpu":
        return Device()
    device = jax.local_devices()[0]
    is_hopper = device.compute_capability == "9.0"
    return Device(device.device_kind, device.core_count) if is_hopper else device.device_kind
