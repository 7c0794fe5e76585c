"""`sample`."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._operations import Apply, Operation, Signature
from jtile._products import calls
from jtile._reductions import launches, shortlists
from jtile._reductions.shortlists import Shortlist
from jtile._targets import Target
from pallas_kernels import sample as kernels
from pallas_kernels.selection import ROW

type Fixed = tuple[tuple[str, Any], ...]  # The options that are Python's numbers.


def sample(
    key: jax.Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """Draws a token from each row of `logits`, `[..., vocabulary]`, and gives them as int32.

    Each option is a scalar or has one value for each row. They apply in this order, each to what
    the one before has left. Of equally likely tokens, the first counts as the likelier.

    Args:
        key: A random key for the whole call, or one for each row.
        logits: Floats. A token of `-inf` is never drawn, unless all are.
        temperature: Divides the logits. At 0, the likeliest token is taken.
        top_k: Keeps so many of the likeliest tokens; 0 keeps all. A Python integer is fastest.
        top_p: Keeps the likeliest, up to the one with which their probability reaches this.
        min_p: Keeps those that are at least this many times as likely as the likeliest.
        backend: See `use_backend`.
    """
    (x,) = calls.plain("sample", logits)
    if not x.ndim or x.shape[-1] == 0 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(
            f"sample: logits is {x.dtype}{list(x.shape)}; give floats, [..., vocabulary]."
        )
    if getattr(key, "dtype", None) == np.uint32:
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, jax.Array) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise TypeError(f"sample: key is {key!r}; give a random key first, and then the logits.")
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    options = {name: each for name, each in options.items() if each is not None}
    fixed = {name: _number(name, n) for name, n in options.items() if isinstance(n, numbers.Real)}
    arrays = {name: jnp.asarray(each) for name, each in options.items() if name not in fixed}
    for name, each in (arrays | {"key": key}).items():
        is_count = name != "top_k" or jnp.issubdtype(each.dtype, jnp.integer)
        if each.shape not in ((), x.shape[:-1]) or not is_count:
            raise ValueError(
                f"sample: {name} is {each.dtype}{list(each.shape)}; give one, or one for each row, "
                f"{x.shape[:-1]}{', as integers' * (name == 'top_k')}."
            )
    fixed = fixed if "temperature" in options else fixed | {"temperature": 1.0}
    return _sample(_backends.resolve("sample", backend), tuple(fixed.items()), key, x, arrays)


def _number(name: str, n: Any) -> Any:
    wanted = {"temperature": "a number from 0 up", "top_k": "an integer from 0 up"}
    is_right = isinstance(n, numbers.Integral) or name != "top_k"
    if not (is_right and float(n) >= 0 and (name in wanted or n <= 1)):
        raise ValueError(f"sample: {name} is {n!r}; give {wanted.get(name, 'one from 0 to 1')}.")
    return min(int(n), 2**31 - 1) if name == "top_k" else float(n)


@_primitive.jit(static=2)
def _sample(backend: Backend | None, fixed: Fixed, key: Any, x: jax.Array, given: Any) -> jax.Array:
    rows, uniform = x.shape[:-1], functools.partial(jax.random.uniform, dtype=jnp.float32)
    for _ in key.shape:
        uniform = jax.vmap(uniform)
    given = given | {"uniform": uniform(key) if key.shape else uniform(key, rows)}
    arrays = [
        jnp.broadcast_to(each.astype(jnp.int32 if name == "top_k" else jnp.float32), rows)
        for name, each in given.items()
    ]
    x = x.astype(jnp.float32) if x.dtype.itemsize > 4 else x
    arrays = lax.stop_gradient([x, *arrays])
    return _primitive.apply(backend, _Sample(len(rows), fixed, tuple(given)), *arrays)[0]


@dataclasses.dataclass(frozen=True)
class _Sample(Operation):
    """Takes logits with so many `leading` axes, and then the arrays of those `names`."""

    leading: int
    fixed: Fixed
    names: tuple[str, ...]

    name = "sample"
    dtypes = (np.dtype(np.int32),)
    serves_tpu = False

    def __post_init__(self) -> None:
        *rows, column = every = tuple(range(self.leading + 1))
        inputs = every, *[tuple(rows)] * len(self.names)
        vars(self).update(signature=Signature(inputs, (tuple(rows),), frozenset({column})))

    def _shortlist(self, length: int) -> Shortlist:
        fixed = dict(self.fixed)
        return Shortlist.of(length, 1 if fixed.get("temperature") == 0 else fixed.get("top_k", 0))

    def unserved(self, *arrays: Any) -> str | None:
        if reason := launches.unserved(arrays):
            return reason
        length = arrays[0].shape[-1]
        fits = self._shortlist(length).length(length) <= shortlists.LONGEST
        return None if fits else f"a row of {length} does not fit a cluster's registers"

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        def one(x: jax.Array, *own: jax.Array) -> jax.Array:
            return kernels.draw(x, True, **dict((*self.fixed, *zip(self.names, own, strict=True))))

        return [functools.reduce(lambda f, _: jax.vmap(f), range(self.leading), one)(*arrays)]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        (*rows, length), (x, *rest) = arrays[0].shape, arrays
        if not x.size:
            return [jnp.zeros(rows, jnp.int32)]
        short = self._shortlist(length)
        levels = shortlists.holding(short.length(length)).blocks(batches=ROW)
        kernel = kernels.sample(levels, short.count, short.size, dict(self.fixed), self.names)
        inputs = *short.operands(target, x.reshape(-1, length)), *(each.ravel() for each in rest)
        return [target.launch(kernel, inputs, out=jnp.int32)[0].reshape(rows)]

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        batched = dataclasses.replace(self, leading=self.leading + 1)
        return apply(batched, *_primitive.batches_first(arrays, dims)), [0]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        return apply(self, *arrays), [None]
