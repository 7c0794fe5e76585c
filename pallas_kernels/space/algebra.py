"""Monoids, which say how partial results merge, and semirings, which say what a product is."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Monoid:
    """An associative, commutative way to combine values.

    Attributes:
        name: What messages call it.
        combine: Merges two values elementwise. A value is an array or a tuple of arrays.
        identity: The scalar value that `combine` ignores, or a function that gives it for a dtype.
    """

    name: str
    combine: Callable[[Any, Any], Any] = dataclasses.field(repr=False)
    identity: Any = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        if not callable(self.combine):
            raise TypeError(f"Monoid: combine is {self.combine!r}; give a function of two values.")
        if not callable(value := self.identity):
            vars(self).update(identity=lambda _: value)

    def __deepcopy__(self, _: Any) -> Monoid:
        return self  # It never changes, and a copy of a `jnp` function would not equal its source.

    def _identities(self, *dtypes: DTypeLike) -> Any:
        """`identity`, as NumPy scalars. Each takes its dtype; given one, Python's numbers do."""
        no_mesh = jax.sharding.AbstractMesh((), ())  # An abstract one has no device to compute on.
        with jax.sharding.use_abstract_mesh(no_mesh), jax.ensure_compile_time_eval():
            leaves, tree = jax.tree.flatten(self.identity(jnp.dtype(dtypes[0])))
        own = (
            dtypes
            if len(dtypes) == len(leaves) > 1
            else [getattr(x, "dtype", dtypes[0]) for x in leaves]
        )
        return tree.unflatten(map(_scalar, leaves, own))


@dataclasses.dataclass(frozen=True)
class Semiring:
    """A matrix product: `add` folds `multiply(a[m, k], b[k, n])` over k."""

    name: str
    add: Monoid = dataclasses.field(repr=False)
    multiply: Callable[[jax.Array, jax.Array], jax.Array] = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.add, Monoid) or not callable(self.multiply):
            raise TypeError(
                f"Semiring: add is {self.add!r} and multiply is {self.multiply!r}; give a Monoid "
                "such as jtile.MIN, and a function of two values."
            )

    def __deepcopy__(self, _: Any) -> Semiring:
        return self  # As for a `Monoid`.


def _scalar(value: Any, dtype: DTypeLike) -> np.ndarray:
    """An infinity that the dtype lacks becomes its extreme."""
    dtype = jnp.dtype(dtype)
    if isinstance(value, float) and np.isinf(value):
        if dtype == np.bool:
            return np.asarray(value > 0)
        is_integer = jnp.issubdtype(dtype, jnp.integer)
        if is_integer or not np.isinf(np.asarray(value).astype(dtype)):
            limits = jnp.iinfo(dtype) if is_integer else jnp.finfo(dtype)
            value = limits.max if value > 0 else limits.min
    return np.asarray(value, dtype)


_lowest, _highest = functools.partial(_scalar, -np.inf), functools.partial(_scalar, np.inf)


def _plus(infinity: Callable[..., np.ndarray], a: jax.Array, b: jax.Array) -> jax.Array:
    """An integer's extreme stands for infinity, which no addition brings back."""
    if not jnp.issubdtype(a.dtype, jnp.integer):
        return a + b
    return jnp.where((a == infinity(a.dtype)) | (b == infinity(a.dtype)), infinity(a.dtype), a + b)


type _Ranked = tuple[jax.Array, jax.Array]  # A value and its index.
_NO_INDEX = np.int32(np.iinfo(np.int32).max)


def _sorted_pair(beats: Callable[..., jax.Array], x: _Ranked, y: _Ranked) -> tuple[_Ranked, ...]:
    """The winner, then the loser. As in `jnp`, NaN wins and ties go to the lower index."""
    (a, i), (b, j) = x, y
    a_nan, b_nan = jnp.isnan(a), jnp.isnan(b)
    first = beats(a, b) | (a_nan & ~b_nan) | (((a == b) | (a_nan & b_nan)) & (i < j))
    return tuple((jnp.where(won, a, b), jnp.where(won, i, j)) for won in (first, ~first))


def _arg(name: str, beats: Callable[..., jax.Array], worst: Callable[..., np.ndarray]) -> Monoid:
    return Monoid(name, lambda x, y: _sorted_pair(beats, x, y)[0], lambda t: (worst(t), _NO_INDEX))


@functools.cache
def largest(k: int) -> Monoid:
    """The monoid whose values are `k` (value, index) pairs, largest first."""
    if not isinstance(k, int) or k < 1:
        raise ValueError(f"largest: k is {k!r}; keep at least one value.")

    def combine(xs: tuple[_Ranked, ...], ys: tuple[_Ranked, ...]) -> tuple[_Ranked, ...]:
        best = list(xs)
        for rank, candidate in enumerate(ys):
            for place in range(rank, k):  # `rank` better ones have been placed already.
                best[place], candidate = _sorted_pair(jnp.greater, best[place], candidate)
        return tuple(best)

    return Monoid(f"top-{k}", combine, lambda dtype: ((_lowest(dtype), _NO_INDEX),) * k)


SUM = Monoid("sum", jnp.add, lambda dtype: _scalar(0, dtype))
PRODUCT = Monoid("product", jnp.multiply, lambda dtype: _scalar(1, dtype))
MAX = Monoid("max", jnp.maximum, _lowest)
MIN = Monoid("min", jnp.minimum, _highest)
ARGMAX = _arg("argmax", jnp.greater, _lowest)
ARGMIN = _arg("argmin", jnp.less, _highest)

SUM_PROD = Semiring("sum-product", SUM, jnp.multiply)
MIN_PLUS = Semiring("min-plus", MIN, functools.partial(_plus, _highest))
MAX_PLUS = Semiring("max-plus", MAX, functools.partial(_plus, _lowest))
