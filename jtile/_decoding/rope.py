"""`rope`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._decoding import rows
from jtile._operations import Apply, Operation, Signature
from jtile._products import calls
from jtile._reductions import launches
from jtile._targets import Target
from pallas_kernels import rope as kernels


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = 10000.0,
    frequencies: ArrayLike | Sequence[float] | None = None,
    interleaved: bool = False,
    backend: Backend | None = None,
) -> jax.Array:
    """Rotary positions: turns each pair of features by its frequency times the token's position.

    Args:
        x: `[..., tokens, heads, d]`.
        positions: Integers or floats that broadcast to `[..., tokens]`. Angles are float32.
        base: Pair i has the frequency `base ** (-2 * i / d)`.
        frequencies: `[n]`, in place of those. Only the first `2 * n` features are then turned.
        interleaved: Whether features 2i and 2i + 1 make a pair. By default i and n + i do.
        backend: See `use_backend`.
    """
    x, positions = calls.plain("rope", x, positions)
    if x.ndim < 3 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(
            f"rope: x is {x.dtype}{list(x.shape)}; give floats [..., tokens, heads, d]."
        )
    pairs = zip(positions.shape[::-1], x.shape[-3::-1], strict=False)
    if positions.ndim > x.ndim - 2 or any(n not in (1, size) for n, size in pairs):
        raise ValueError(
            f"rope: positions has shape {positions.shape} and x has shape {x.shape}; give "
            f"positions that broadcast to {x.shape[:-2]}."
        )
    if frequencies is None:
        if x.shape[-1] % 2:
            raise ValueError(
                f"rope: a head has {x.shape[-1]} features; give frequencies for pairs."
            )
        if isinstance(base, jax.core.Tracer) or not float(base) > 0:
            raise ValueError(
                f"rope: base is {base!r}; give a positive, untraced number, or frequencies."
            )
        frequencies = np.float32(float(base) ** -(np.arange(0, x.shape[-1], 2) / x.shape[-1]))
    frequencies = checked_frequencies("rope", frequencies, x.shape[-1])
    return _rope(_backends.resolve("rope", backend), bool(interleaved), x, positions, frequencies)


def checked_frequencies(call: str, given: Any, features: int) -> jax.Array:
    frequencies = jnp.asarray(given, jnp.float32)
    if frequencies.ndim != 1 or 2 * len(frequencies) > features:
        raise ValueError(
            f"{call}: frequencies has shape {frequencies.shape}; give one for each pair that is "
            f"turned, so at most {features // 2}."
        )
    return frequencies


def rates_of(frequencies: jax.Array, features: int, interleaved: bool) -> jax.Array:
    """Each feature's frequency: negative for the first of a pair, and zero if it is not turned."""
    rates = jnp.stack([-frequencies, frequencies], axis=int(interleaved)).ravel()
    return jnp.pad(rates, (0, features - len(rates)))


@_primitive.jit(static=2)
def _rope(backend: Backend | None, interleaved: bool, x: Any, positions: Any, own: Any) -> Any:
    rates = rates_of(own, x.shape[-1], interleaved)
    positions = positions if positions.dtype == np.int32 else positions.astype(jnp.float32)
    operation = Rope(x.ndim - 2, len(own), interleaved, (x.dtype,))
    return _primitive.apply(
        backend, operation, x, jnp.broadcast_to(positions, x.shape[:-2]), rates
    )[0]


@dataclasses.dataclass(frozen=True)
class Rope(Operation):
    """Takes `x` with so many `leading` axes of tokens, their positions, and the features' rates."""

    leading: int
    pairs: int
    interleaved: bool
    dtypes: tuple[np.dtype, ...]

    name = "rope"
    serves_tpu = False

    def __post_init__(self) -> None:
        every = tuple(range(self.leading + 2))
        inputs = every, every[:-2], every[-1:]
        vars(self).update(signature=Signature(inputs, (every,), frozenset(every[-1:])))

    def unserved(self, *arrays: Any) -> str | None:
        if reason := launches.unserved(arrays):
            return reason
        is_wide = arrays[0].shape[-1] > rows.WIDEST
        return f"no kernel serves heads larger than {rows.WIDEST}" if is_wide else None

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (x, positions, rates), wide = arrays, launches.widened(arrays[0].dtype)
        angles = positions.astype(jnp.float32)[..., None, None] * rates
        out = kernels.turned(x.astype(wide), angles.astype(wide), self.pairs, self.interleaved)
        return [out.astype(x.dtype)]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        x, positions, rates = arrays
        if not x.size or not self.pairs:
            return [x]
        flat = lax.collapse(x, 0, self.leading)
        levels = rows.levels(target, flat.shape, x.dtype.itemsize)
        kernel = kernels.rope(levels, self.pairs, self.interleaved)
        return [target.launch(kernel, [flat, positions.ravel(), rates])[0].reshape(x.shape)]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        if dims[2] is not None:
            return self.each_in_turn(apply, arrays, dims)
        batched = dataclasses.replace(self, leading=self.leading + 1)
        return apply(batched, *_primitive.batches_first(arrays[:2], dims[:2]), arrays[2]), [0]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        """It is linear in `x`. The part that comes of moving angles is plain JAX."""
        outs, (dx, *others) = apply(self, *arrays), tangents
        parts = [] if dx is None else list(apply(self, dx, *arrays[1:]))
        if any(each is not None for each in others):
            parts += self.plain_tangents(arrays, [None, *others], like=outs)
        return outs, [sum(parts[1:], parts[0]) if parts else None]

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        if list(wanted) != [0]:
            return super().transpose(apply, cotangents, arrays, wanted)
        return apply(self, cotangents[0], arrays[1], -arrays[2])
