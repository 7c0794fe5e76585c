"""Random kernel bodies in random layouts. Their values are small integers, so results are exact."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jtile
from tests import harness

B, M, N, K = jtile.axes("b m n k")
BATCHES = 3
_MOST_CELLS = 64 * 192


def _leaf(m, n, **more):
    return jtile.Levels.leaf({B: 1, M: m, N: n, **({K: more["k"]} if more else {})})


# For each: the levels, one tile's shape, and the instruction of a product that makes the tile.
LAYOUTS = {
    "wgmma": (_leaf(64, 64, k=32).walk_every(K).blocks(B), (64, 64), "wgmma"),
    "wgmma, 96 wide": (_leaf(64, 96, k=32).walk_every(K).blocks(B), (64, 96), "wgmma"),
    "wgmma, transposed": (_leaf(24, 64, k=32).walk_every(K).blocks(B), (24, 64), "wgmma"),
    "two warpgroups": (_leaf(64, 16).warpgroups({B: 2}).blocks(B), (64, 16), None),
    "a warpgroup, padded": (_leaf(13, 22).blocks(B, persistent=True), (13, 22), None),
    "mma": (_leaf(16, 16, k=32).warps({M: 2, N: 2}).walk_every(K).blocks(B), (32, 32), "mma"),
    "lanes along rows": (_leaf(2, 6).lanes({M: 32}).blocks(B), (64, 6), None),
    "lanes and warps": (_leaf(2, 4).lanes({M: 4, N: 8}).warps({M: 4}).blocks(B), (32, 32), None),
    "interleaved": (
        _leaf(3, 2).walk({N: 2}).lanes({N: 16}, interleaved=N).warps({M: 3}).blocks(B),
        (9, 64),
        None,
    ),
    "odd lanes": (_leaf(2, 2).lanes({M: 5, N: 6}).warps({N: 2}).blocks(B), (10, 24), None),
    "a cluster": (
        _leaf(4, 1).lanes({N: 32}).warps({M: 4}).warpgroups({M: 2}).cluster({N: 2}).blocks(B),
        (32, 64),
        None,
    ),
    "a warp to a tile": (_leaf(2, 3).lanes({M: 4, N: 8}).warps(B, spanning=4), (8, 24), None),
}


def _small(x):
    return jnp.clip(x, -100, 100)


def _loose(x):
    """The same array, with no trace of which axis lay along which dimension."""
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0)] * x.ndim)


def _reduce(draw, x, dim):
    name = draw.choice(["sum", "max", "min", "any", "all", "argmax", "argmin", "fold"])
    if name == "fold":
        _, total = jtile.fold((x, _loose(x).astype(jnp.int32)), jtile.ARGMIN, dim)
    else:
        total = getattr(jnp, name)(x > 0 if name in ("any", "all") else x, dim, keepdims=True)
    total = _small(total.astype(jnp.int32)).astype(x.dtype)
    return total if draw.random() < 0.2 else _small(total.astype(jnp.int32) - x.astype(jnp.int32))


def _scan(draw, x, dim):
    scan = draw.choice([lax.cumsum, lax.cummax, lax.cummin])
    return _small(scan(x.astype(jnp.int32), dim, reverse=draw.random() < 0.3))


def _slice(draw, x, dim):
    step = draw.choice([1, 1, 2, 3])
    start = draw.randrange(x.shape[dim] // 2 + 1)
    stop = draw.choice([x.shape[dim], draw.randint(start + 1, x.shape[dim])])
    return lax.slice_in_dim(x, start, stop, step, dim)


def _swap(draw, x, dim):
    at = draw.choice([x.shape[dim] // 2, draw.randint(0, x.shape[dim])])
    if at in (0, x.shape[dim]):
        return jnp.concatenate([x, -x], dim)
    first, second = jnp.split(x, [at], dim)
    return jnp.concatenate([second, -first], dim)


def _reshape(draw, x, dim):
    shape, size = [], x.size
    for _ in range(draw.randint(1, 2)):
        shape.append(draw.choice([n for n in range(1, size + 1) if size % n == 0 and n <= 128]))
        size //= shape[-1]
    return x.reshape(*shape, size) if draw.random() < 0.5 else x.reshape(size, *shape)


def _pairs(draw, x, dim):
    if x.shape[-1] % 2 or x.ndim > 2:
        return jnp.stack([x, -x], dim).max(-1)
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    return jnp.stack([-pairs[..., 1], pairs[..., 0]], -1).reshape(x.shape)


def _meet(draw, x, dim):
    """With its own transpose, which is in another layout."""
    side = min(x.shape[-2:])
    square = _loose(x[..., :side, :side])
    return jnp.maximum(square, square.swapaxes(-1, -2))


def _outer(draw, x, dim):
    rows = _loose(x.max(axis=[n for n in range(x.ndim) if n != dim]))[:64]
    return jnp.minimum(rows[:, None], rows[None] + jnp.arange(len(rows), dtype=x.dtype) % 3)


def _loop(draw, x, dim):
    def step(i, x):
        row = lax.dynamic_slice_in_dim(x, i * 2, 1, dim)
        return lax.dynamic_update_slice_in_dim(jnp.maximum(x, -row), row, i + 1, dim)

    return lax.fori_loop(0, 3, step, x)


def _rows(draw, x, dim):
    def step(peak, row):
        return jnp.maximum(peak, row), jnp.minimum(peak, -row)

    first = jnp.full(x.shape[1:], -2, x.dtype)
    return lax.scan(step, first, x[:5], reverse=draw.random() < 0.5)[1]


def _branch(draw, x, dim):
    is_odd = x.astype(jnp.int32).sum() % 2 == 1
    return lax.cond(is_odd, lambda: _loose(jnp.flip(x, dim)), lambda: jnp.ones_like(x))


STEPS = {
    "reduce": _reduce,
    "scan": _scan,
    "slice": _slice,
    "swap": _swap,
    "reshape": _reshape,
    "pairs": _pairs,
    "meet": _meet,
    "outer": _outer,
    "loop": _loop,
    "rows": _rows,
    "branch": _branch,
    "roll": lambda draw, x, dim: jnp.roll(x, draw.choice([1, -1, 3, 8]), dim),
    "flip": lambda draw, x, dim: jnp.flip(x, dim),
    "transpose": lambda draw, x, dim: x.transpose(draw.sample(range(x.ndim), x.ndim)),
    "pad": lambda draw, x, dim: lax.pad(
        x,
        np.ones((), x.dtype),
        [
            (draw.randrange(3), 1, draw.randrange(2)) if n == dim else (0, 0, 0)
            for n in range(x.ndim)
        ],
    ),
    "iota": lambda draw, x, dim: (
        x + lax.broadcasted_iota(jnp.int32, x.shape, dim).astype(x.dtype) % 2
    ),
}


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    layout: str
    steps: tuple[str, ...]

    def body(self, x):
        """One tile's result, in plain JAX. It has the tile's shape again."""
        draw, shape = random.Random(self.seed), x.shape
        for name in self.steps:
            x = x.astype(draw.choice([jnp.int32, jnp.int32, jnp.int16, jnp.int8]))
            if name not in ("outer", "iota"):
                x = x.astype(draw.choice([x.dtype, jnp.float32, jnp.bfloat16]))
            x = STEPS[name](draw, x, draw.randrange(x.ndim))
            x = x[None] if x.ndim < 2 else x.max(0) if x.ndim > 3 else x
            while x.size > min(_MOST_CELLS, 3 * shape[0] * shape[1]):
                x = lax.slice_in_dim(x, 0, max(x.shape) // 2, axis=int(np.argmax(x.shape)))
        x = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        return lax.pad(x, -7.0, [(0, n - own, 0) for n, own in zip(shape, x.shape, strict=True)])

    @property
    def factors(self):
        _, shape, _ = LAYOUTS[self.layout]
        return [harness.integers((BATCHES, n, 32), seed=self.seed, bound=1) for n in shape]

    @property
    def tiles(self):
        return np.einsum("bmk,bnk->bmn", *map(np.float32, self.factors))

    def kernel(self):
        """The kernel and its inputs. It loads its tile, or makes it by a product."""
        levels, _, instruction = LAYOUTS[self.layout]

        @jtile.kernel(levels, x=(B, M, N), out=(B, M, N))
        def loaded(x, out):
            out.store(self.body(x.load()))

        @jtile.kernel(levels, a=(B, M, K), b=(B, N, K), out=(B, M, N))
        def multiplied(a, b, out):
            acc = out.accumulator(a, b, instruction)
            jtile.pipelined(a, b)(acc.mma)
            out.store(self.body(acc.value))

        if instruction:
            return functools.partial(multiplied, out=jnp.float32), self.factors
        return loaded, [self.tiles]

    def check(self, backend):
        """Compares the kernel on a backend of the harness with the interpreter."""
        kernel, inputs = self.kernel()
        with jax.default_device(jax.devices("cpu")[0]):  # It compiles fastest there.
            expected = np.asarray(kernel(*inputs, backend="interpret"))
        with harness.running_on(backend, may_spill=2**16):
            np.testing.assert_array_equal(kernel(*inputs), expected, err_msg=str(self))


@functools.cache
def case(seed):
    """Seeds in a row go through the layouts, and through the first steps."""
    draw = random.Random(seed)
    steps = list(STEPS)[seed % len(STEPS)], *draw.choices(list(STEPS), k=draw.randint(1, 2))
    return Case(seed, list(LAYOUTS)[(seed + seed // 48) % len(LAYOUTS)], steps)
