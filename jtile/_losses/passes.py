"""The loss and its gradients on one device, a chunk at a time.

The gradient of a row of logits is `exp(logit - offset)` times one factor, for any offset, except at
the label. bfloat16 has the range of float32, so a rough guess at the row's largest logit will do
for the offset. The first product can therefore store exponentials before their sum is known. The
label's cell is then patched, and the other two products apply the factor to their small operand.
So no pass over the logits lies between the products. If a guess was far off, the chunk is redone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile._losses.budget import Budget, Chunks
from jtile._losses.products import Step
from jtile._operations import Apply
from jtile._reductions.launches import widened
from pallas_kernels.cross_entropy import Logits

_SAMPLE = 256  # Columns, whose largest logit is the guess.
_FAR = 50.0  # A guess this far off leaves sums and factors ample room in float32.
_AS_GIVEN: Any = {"allow_negative_indices": False}

type Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Options:
    """`vocabulary` is that of all the devices together."""

    vocabulary: int
    transpose_w: bool
    label_smoothing: float
    cap: float | None
    z_loss: float
    max_bytes: int | None
    precision: Any


class Rows(NamedTuple):
    """What is known of each token's logits.

    Attributes:
        offset: What is subtracted from them before exponentials are taken.
        others: The sum of those exponentials, but for the label's.
        peak: The largest logit,
        target: the label's,
        total: and with label smoothing, the sum of them all.
    """

    offset: jax.Array
    others: jax.Array
    peak: jax.Array
    target: jax.Array
    total: Any = 0.0

    @property
    def excess(self) -> jax.Array:
        """The log-sum-exp less the label's logit, exact even where that is tiny."""
        return jax.nn.softplus(jnp.log(self.others) + (self.offset - self.target))

    @property
    def lse(self) -> jax.Array:
        return jnp.logaddexp(jnp.log(self.others) + self.offset, self.target)


@dataclasses.dataclass(frozen=True)
class Passes:
    """`given` has `x`, `w`, `labels`, any `bias`, and for gradients a `coefficient`.

    That is the cotangent of each token's loss. Where devices split the vocabulary over mesh `axes`,
    this one's columns begin at `first`.
    """

    options: Options
    run: Apply
    given: Arrays
    axes: tuple[Any, ...] = ()
    first: Any = 0

    @property
    def _dtype(self) -> np.dtype:
        return self.given["x"].dtype

    @property
    def _wide(self) -> np.dtype:
        return widened(self._dtype)

    @property
    def _w(self) -> str:
        return "vh" if self.options.transpose_w else "hv"

    @property
    def _columns(self) -> int:
        return self.given["w"].shape[self._w.index("v")]

    @property
    def _epilogue(self) -> Logits:
        """float16 lacks the range for exponentials, and smoothing adds to every cell."""
        smooths = self.options.label_smoothing > 0
        return Logits(self.options.cap, smooths, not smooths and self._dtype != np.float16)

    def _product(self, name: str, spelling: str, dtype: Any, *arrays: Any, **more: Any) -> Any:
        rows = [self._wide] * spelling.partition("->")[2].count(",")
        dtypes = np.dtype(dtype), *rows
        return self.run(
            Step(f"loss_{name}", spelling, dtypes, self.options.precision, **more), *arrays
        )

    def _tokens(self, start: Any, count: int) -> tuple[jax.Array, jax.Array]:
        """Some tokens' inputs, which are zero if they are ignored, and their local labels."""
        x, labels = (lax.dynamic_slice_in_dim(self.given[n], start, count) for n in ("x", "labels"))
        return jnp.where(labels[:, None] < 0, 0, x), labels - self.first

    def _weights(self, start: Any, count: int) -> list[jax.Array]:
        """Some columns' weights, and any bias."""
        dims = {"w": self._w.index("v"), "bias": 0}
        named = (name for name in dims if name in self.given)
        return [
            lax.dynamic_slice_in_dim(self.given[n], start, count, dims[n], **_AS_GIVEN)
            for n in named
        ]

    def _logits(self, stores: bool, x: Any, labels: Any, offset: Any, w: Any, *bias: Any) -> Any:
        """What is stored of the logits, or None; and each row's folds."""
        epilogue = dataclasses.replace(self._epilogue, stores=stores)
        outputs = ",".join(["tv"] * stores + ["t"] * len(epilogue.monoids))
        spelling, arrays = f"th,{self._w},t,t{',v' * len(bias)}->{outputs}", (x, w, offset, labels)
        dtype = self._dtype if stores else self._wide
        results = self._product("logits", spelling, dtype, *arrays, *bias, epilogue=epilogue)
        return results if stores else [None, *results]

    def _forward(self, x: jax.Array, labels: jax.Array, stores: bool) -> tuple[Any, Rows]:
        """What is stored of some tokens' logits, and their rows over the whole vocabulary."""

        def attempt(offset: jax.Array) -> tuple[Any, Rows]:
            stored, target, peak, *sums = self._logits(stores, x, labels, offset, *weights)
            target, others, *total = lax.psum([target, *sums], self.axes)
            is_known = (labels + self.first >= 0) & (labels + self.first < self.options.vocabulary)
            peak = jnp.maximum(lax.pmax(peak, self.axes), jnp.where(is_known, target, -jnp.inf))
            return stored, Rows(offset, others, peak, target, *total)

        weights = self._weights(0, self._columns)
        w, *bias = self._weights(0, min(_SAMPLE, self._columns))
        (sample,) = self._product("guess", f"th,{self._w}->tv", self._wide, x, w)
        guess = lax.pmax(
            self._epilogue.capped(sample + bias[0] if bias else sample).max(axis=1), self.axes
        )
        stored, rows = attempt(jnp.where(jnp.isfinite(guess), guess, 0))
        # A loop of at most one step: `lax.cond` would copy what it keeps.
        start: Any = (jnp.abs(rows.peak - rows.offset) > _FAR).any(), stored, rows
        return lax.while_loop(lambda s: s[0], lambda s: (False, *attempt(s[2].peak)), start)[1:]

    def _losses(self, rows: Rows, labels: jax.Array) -> jax.Array:
        options, losses = self.options, rows.excess
        if options.label_smoothing:
            losses += options.label_smoothing * (rows.target - rows.total / options.vocabulary)
        losses += options.z_loss * jnp.square(rows.lse) if options.z_loss else 0
        return jnp.where(labels < 0, 0, jnp.where(labels < options.vocabulary, losses, jnp.nan))

    def _share(self, rows: Rows) -> jax.Array:
        """What makes each row's stored exponentials its softmax, with `z_loss`'s part."""
        share = jnp.exp(rows.offset - rows.lse) * (1 + 2 * self.options.z_loss * rows.lse)
        return jnp.where(share == 0, 2.0**-100, share)  # The label's cell is divided by it.

    def _factors(self, rows: Rows, coefficient: jax.Array) -> jax.Array:
        """Each row's factor that `_gradient` leaves to the products. See `Logits.is_direct`."""
        is_direct = self._epilogue.is_direct
        return coefficient * self._share(rows) if is_direct else jnp.ones_like(coefficient)

    def _gradient(self, stored: Any, rows: Rows, labels: Any, coefficient: Any) -> jax.Array:
        """That of the logits, but for each row's `_factors`."""
        options, epilogue = self.options, self._epilogue
        extra = 2 * options.z_loss * rows.lse  # The softmax counts `1 + extra` times.
        at_label = jnp.expm1(-rows.excess) + extra * jnp.exp(-rows.excess)
        at_label *= epilogue.slope(rows.target)
        if epilogue.is_direct:
            cells = stored.at[jnp.arange(len(labels)), labels]
            patch = (at_label / self._share(rows)).astype(stored.dtype)
            return cells.set(patch, mode="drop", wrap_negative_indices=False)
        below, smoothing = stored.astype(self._wide), options.label_smoothing
        slope = epilogue.slope(below + rows.offset[:, None])
        cells = jnp.exp(below + (rows.offset - rows.lse)[:, None]) * (1 + extra[:, None]) * slope
        cells -= smoothing / options.vocabulary * slope
        at_label += (smoothing - smoothing / options.vocabulary) * epilogue.slope(rows.target)
        cells = jnp.where(jnp.arange(stored.shape[1]) == labels[:, None], at_label[:, None], cells)
        return (cells * coefficient[:, None]).astype(stored.dtype)

    def _coefficients(self) -> jax.Array:
        labels, given = self.given["labels"], self.given["coefficient"]
        return jnp.where(labels < 0, 0, jnp.where(labels < self.options.vocabulary, given, jnp.nan))

    def _dw(self, scaled: Any, cells: Any, dtype: Any, into: Any = None) -> jax.Array:
        """`scaled` are the tokens' inputs, times their factors."""
        arrays, w = (scaled.astype(cells.dtype), cells), self._w
        if into is None:
            return self._product("dw", f"th,tv->{w}", dtype, *arrays)[0]
        return self._product("dw", f"th,tv,{w}->{w}", dtype, *arrays, into, accumulates=True)[0]

    def _dbias(self, cells: jax.Array, factors: jax.Array) -> jax.Array:
        return self._product("dbias", "t,tv->v", self._wide, factors.astype(cells.dtype), cells)[0]

    def results(self, wanted: Collection[str]) -> Arrays:
        """`losses`, and those of `dx`, `dw` and `dbias` that are wanted."""
        tokens, width = self.given["x"].shape
        sizes = tokens, width, self._columns
        budget = Budget(*sizes, self._dtype.itemsize, "dx" in wanted, "dw" in wanted, bool(wanted))
        is_static = all(isinstance(size, int) for size in sizes)
        chunks = budget.chunks(self.options.max_bytes) if is_static else None
        if chunks is None or chunks.columns is None:
            return self._by_tokens(chunks, wanted)[0]
        results, rows = self._by_tokens(chunks, ())
        return results | self._by_columns(chunks.columns, rows, wanted)

    def _by_tokens(self, chunks: Chunks | None, wanted: Collection[str]) -> tuple[Arrays, Rows]:
        given, tokens = self.given, self.given["x"].shape[0]
        is_whole = chunks is None or chunks.tokens >= tokens

        def step(start: Any, count: int, sums: Arrays) -> tuple[Any, Arrays]:
            x, labels = self._tokens(start, count)
            stored, rows = self._forward(x, labels, stores=bool(wanted))
            own, sums = {}, dict(sums)
            if "coefficient" in given and wanted:
                coefficient = lax.dynamic_slice_in_dim(self._coefficients(), start, count)
                cells = self._gradient(stored, rows, labels, coefficient)
                factors = self._factors(rows, coefficient)
                if "dx" in wanted:
                    spelling, arrays = f"tv,{self._w},t->th", (cells, given["w"], factors)
                    own["dx"] = self._product(
                        "dx", spelling, x.dtype, *arrays, epilogue=jnp.multiply
                    )[0]
                if "dw" in wanted:
                    dtype = x.dtype if is_whole else self._wide
                    sums["dw"] = self._dw(x * factors[:, None], cells, dtype, sums.get("dw"))
                if "dbias" in wanted:
                    sums["dbias"] = sums.get("dbias", 0) + self._dbias(cells, factors)
            return (own, rows._replace(total=jnp.broadcast_to(rows.total, labels.shape))), sums

        if chunks is None or is_whole:
            (own, rows), sums = step(0, tokens, {})
        else:
            sums = {
                f"d{n}": jnp.zeros_like(given[n], self._wide)
                for n in ("w", "bias")
                if f"d{n}" in wanted
            }
            (own, rows), sums = _in_chunks(tokens, chunks.tokens, step, sums)
        return {"losses": self._losses(rows, given["labels"]), **own, **sums}, rows

    def _by_columns(self, columns: int, rows: Rows, wanted: Collection[str]) -> Arrays:
        x, labels = self._tokens(0, len(self.given["x"]))
        factors = self._factors(rows, coefficient := self._coefficients())
        scaled = lax.optimization_barrier((x * factors[:, None]).astype(x.dtype))  # Made once.

        def step(start: Any, count: int, state: Any) -> tuple[Arrays, Any]:
            (dx, dw), (w, *bias) = state, self._weights(start, count)
            spelling, arrays = f"th,{self._w},t{',v' * len(bias)}->tv", (x, w, rows.offset, *bias)
            (stored,) = self._product(
                "again", spelling, x.dtype, *arrays, epilogue=self._epilogue.stored
            )
            cells = self._gradient(stored, rows, labels - start, coefficient)
            if dx is not None:
                spelling = f"tv,{self._w},th->th"
                (dx,) = self._product("dx", spelling, self._wide, cells, w, dx, accumulates=True)
                dx, cells = lax.optimization_barrier((dx, cells))  # Frees `w` before `own` is made.
            own = self._dw(scaled, cells, x.dtype)
            dw = lax.dynamic_update_slice_in_dim(dw, own, start, self._w.index("v"), **_AS_GIVEN)
            return {"dbias": self._dbias(cells, factors)} if "dbias" in wanted else {}, (dx, dw)

        dx = jnp.zeros_like(x, self._wide) if "dx" in wanted else None
        state = dx, lax.empty(self.given["w"].shape, x.dtype)
        own, (dx, dw) = _in_chunks(self._columns, columns, step, state)
        return own | {"dw": dw} | ({} if dx is None else {"dx": dx * factors[:, None]})


def _in_chunks(size: int, chunk: int, step: Callable[..., Any], state: Any) -> tuple[Any, Any]:
    """Calls `step(start, count, state)`, which gives arrays to be joined and the next state."""
    count, rest = divmod(size, chunk)

    def counted(carry: Any, _: None) -> Any:  # XLA passes slices in place if a counter gives them.
        parts, state = step(chunk * carry[0], chunk, carry[1])
        return (carry[0] + 1, state), parts

    (_, state), parts = lax.scan(counted, (jnp.int32(0), state), length=count)
    parts = jax.tree.map(lambda x: lax.collapse(x, 0, 2), parts)
    if not rest:
        return parts, state
    state = lax.optimization_barrier(state)
    last, state = step(size - rest, rest, state)
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), parts, last), state
