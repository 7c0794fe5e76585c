"""Keeps Mosaic from starting ptxas again and again, only to ask for its version."""

import functools

import jax
from jax.experimental.mosaic.gpu import fragmented_array


@functools.cache
def remember_version() -> None:
    """Mosaic asks at every cast of 8 bits or fewer, as in each `pl.when`, which takes 10 ms.

    From jax 0.12 on, it keeps the answer itself.
    """
    if jax.__version_info__ < (0, 12) and (library := vars(fragmented_array)["mgpu_lib"]):
        extension = library._mosaic_gpu_ext
        extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)
