"""Codes: the narrow numbers that quantised arrays hold, and how they are packed into words.

Codes of fewer than 8 bits lie in 16-bit words, in groups of eight words. Word c of a group holds
the group's codes c, c + 8, c + 16 and so on, from its low bits up. So a shift and a mask of
neighbouring words give neighbouring codes, on any machine that works on several words at once.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

GROUP_WORDS = 8
WORD = np.dtype(np.uint16)
EXPONENT = np.dtype(np.uint8)  # A scale of this dtype is E8M0: 2 ** (e - 127), and NaN for 255.
_TINY = np.finfo(np.float32).tiny


@dataclasses.dataclass(frozen=True)
class Code:
    """A narrow number.

    Attributes:
        name: What messages call it.
        dtype: What it is stored in: its own 8-bit dtype, or words.
        largest: The largest number that it holds.
        numbers: For a code in words, the number that each bit pattern stands for.
    """

    name: str
    dtype: np.dtype
    largest: float
    numbers: tuple[float, ...] = dataclasses.field(default=(), repr=False)

    @property
    def bits(self) -> int:
        return len(self.numbers).bit_length() - 1 if self.numbers else 8

    @property
    def per_word(self) -> int:
        return 8 * self.dtype.itemsize // self.bits

    @property
    def group(self) -> int:
        """How many codes are stored together."""
        return GROUP_WORDS * self.per_word if self.numbers else 1

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")

    def encode(self, x: jax.Array) -> jax.Array:
        """The codes nearest to float32 values: in `dtype`, or for words as bit patterns."""
        x = jnp.clip(x, -self.largest - self.is_integer, self.largest)
        if self.is_integer:
            whole = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32)
            return whole - int(self.numbers[0]) if self.numbers else whole.astype(self.dtype)
        if not self.numbers:
            return x.astype(self.dtype)
        ranked = sorted(
            {number + 0.0: self.numbers.index(number) for number in self.numbers}.items()
        )
        patterns = jnp.full_like(x, ranked[0][1], jnp.int32)
        for (below, _), (above, pattern) in itertools.pairwise(ranked):
            middle = (below + above) / 2  # A tie goes to the even pattern.
            patterns = jnp.where(x > middle if pattern % 2 else x >= middle, pattern, patterns)
        return patterns

    def decode(self, codes: jax.Array) -> jax.Array:
        """The float32 numbers that the results of `encode` stand for."""
        if not self.numbers or self.is_integer:
            return codes.astype(jnp.float32) + (self.numbers[0] if self.numbers else 0)
        numbers = jnp.zeros_like(codes, jnp.float32)
        for pattern, number in enumerate(self.numbers):
            numbers = jnp.where(codes == pattern, np.float32(number), numbers)
        return numbers

    def pack(self, codes: jax.Array, axis: int) -> jax.Array:
        """Stores the results of `encode`, which are whole groups along `axis`."""
        if not self.numbers:
            return codes
        axis %= codes.ndim
        planes = _split(codes, axis, (self.per_word, GROUP_WORDS))
        shifted = planes << self.bits * lax.broadcasted_iota(jnp.int32, planes.shape, axis + 1)
        return lax.collapse(shifted.sum(axis + 1).astype(WORD), axis, axis + 2)

    def unpack(self, stored: jax.Array, axis: int) -> jax.Array:
        """The inverse of `pack`."""
        if not self.numbers:
            return stored
        axis %= stored.ndim
        words = _split(stored.astype(jnp.int32), axis, (1, GROUP_WORDS))
        shape = [self.per_word if dim == axis + 1 else 1 for dim in range(words.ndim)]
        planes = words >> self.bits * lax.broadcasted_iota(jnp.int32, shape, axis + 1)
        return lax.collapse(planes & len(self.numbers) - 1, axis, axis + 3)

    def scale_for(self, peak: jax.Array, dtype: Any) -> jax.Array:
        """The scale, in `dtype`, of a block whose largest magnitude is `peak`. It is never zero."""
        if dtype != EXPONENT:
            return jnp.maximum(peak / np.float32(self.largest), _TINY).astype(dtype)
        exponent = lax.bitcast_convert_type(peak, jnp.int32) >> 23 & 255
        fitted = jnp.maximum(exponent - int(math.log2(self.largest)), 1)
        return jnp.where(exponent == 255, 255, fitted).astype(EXPONENT)


@dataclasses.dataclass(frozen=True)
class Scales:
    """An array with one element for each `block`, whose extent None is a whole axis."""

    array: Any
    block: tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Packed:
    """A kernel's argument that stands for `(codes - zeros) * scales`, of `shape` and `dtype`.

    The codes are packed along `axis`, and stored with the array's axes in `order`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    code: Code
    axis: int
    codes: Any
    scales: Sequence[Scales]
    zeros: Scales | None

    def regrouped(self, dims: Sequence[Sequence[int]]) -> Packed:
        """With an axis for each run of neighbouring `dims`. Those that are joined have no block."""

        def shape(old: Sequence[int]) -> list[int]:
            return [math.prod(old[dim] for dim in run) for run in dims]

        def scales(old: Scales) -> Scales:
            block = tuple(old.block[run[0]] if run else 1 for run in dims)
            return Scales(reshaped(old.array, shape(old.array.shape)), block)

        axis = [list(run) for run in dims].index([self.axis])
        order = stored_order(self.code, axis, len(dims))
        stored = shape([self.codes.shape[self.order.index(dim)] for dim in range(len(self.shape))])
        codes = reshaped(self.codes, [stored[dim] for dim in order])
        rest = [scales(each) for each in self.scales], self.zeros and scales(self.zeros)
        return Packed(tuple(shape(self.shape)), self.dtype, self.code, axis, codes, *rest)

    @property
    def order(self) -> list[int]:
        return stored_order(self.code, self.axis, len(self.shape))

    @property
    def arrays(self) -> list[Any]:
        return [self.codes, *(each.array for each in (*self.scales, self.zeros) if each)]


def stored_order(code: Code, axis: int, rank: int) -> list[int]:
    """The axes of stored codes. Tensor cores read 8-bit ones only along their last axis."""
    dims = list(range(rank))
    return dims if code.numbers else sorted(dims, key=lambda dim: dim == axis % rank)


def reshaped(x: Any, shape: Sequence[int]) -> Any:
    """`x.reshape`, for an array or the type of one."""
    is_type = isinstance(x, jax.ShapeDtypeStruct)
    return jax.ShapeDtypeStruct(shape, x.dtype) if is_type else x.reshape(shape)


def factor(scale: jax.Array) -> jax.Array:
    """What a stored scale multiplies by, in float32."""
    if scale.dtype != EXPONENT:
        return scale.astype(jnp.float32)
    exponent = scale.astype(jnp.int32)
    # Patterns 0 and 255 each need the top bit of the mantissa: for 2 ** -127, and for NaN.
    ends = (exponent + 1 & 255) < 2
    return lax.bitcast_convert_type(exponent << 23 | ends.astype(jnp.int32) << 22, jnp.float32)


def _split(x: jax.Array, axis: int, inner: tuple[int, int]) -> jax.Array:
    outer = x.shape[axis] // math.prod(inner)
    return x.reshape(*x.shape[:axis], outer, *inner, *x.shape[axis + 1 :])


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# fmt: off
_NF4 = (  # The quantiles of a normal distribution in QLoRA (Dettmers et al., 2023), appendix E.
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)
# fmt: on

INT8 = Code("int8", np.dtype(np.int8), 127)
INT4 = Code("int4", WORD, 7, tuple(range(-8, 8)))
INT2 = Code("int2", WORD, 1, tuple(range(-2, 2)))
NF4 = Code("nf4", WORD, 1, _NF4)
E2M1 = Code("e2m1", WORD, 6, (*_E2M1, *(-number for number in _E2M1)))
E4M3 = Code("e4m3", np.dtype(jnp.float8_e4m3fn), 448)
E5M2 = Code("e5m2", np.dtype(jnp.float8_e5m2), 57344)
