"""The `Machine` in plain JAX, for tests: all of a cluster's threads at once, in step.

What the GPU would fault on, a misaligned or stray access, reads or writes a poisoned value.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.extend import core
from jax.interpreters import mlir

from pallas_kernels.targets import evaluator
from pallas_kernels.targets.hopper.layout.machine import Access, Registers, Route


def run(
    work: Callable[..., None],
    workers: int,
    per_block: int,
    cluster: int,
    given: Mapping[Any, Any],
    made: Mapping[Any, Any],
) -> dict[Any, jax.Array]:
    refs = {key: jax.new_ref(jnp.full(x.shape, _poison(x.dtype))) for key, x in made.items()}
    machine = Simulated(per_block * cluster, per_block)
    lax.fori_loop(0, workers, lambda n, _: work(machine, {**given, **refs}, n), None)
    return {key: jax.freeze(ref) for key, ref in refs.items()}


def constant(numbers: Any) -> jax.Array:
    """An int32 vector. A kernel may not close over an array, so it is made by a primitive."""
    return _constant_p.bind(data=np.asarray(numbers, np.int32).tobytes())


_constant_p = core.Primitive("jtile_constant")
_constant_p.def_impl(lambda data: jnp.asarray(np.frombuffer(data, np.int32)))
_constant_p.def_abstract_eval(lambda data: jax.core.ShapedArray((len(data) // 4,), np.int32))
mlir.register_lowering(
    _constant_p, lambda _, data: [mlir.ir_constant(np.frombuffer(data, np.int32))]
)


def taken(array: jax.Array, rows: Any) -> jax.Array:
    return array.at[constant(rows)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _poison(dtype: Any) -> jax.Array:
    return jnp.array(jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 99, dtype)


@dataclasses.dataclass(frozen=True)
class Simulated:
    width: int  # The threads in a cluster,
    per_block: int  # and in a block.

    def _table(self, registers: Registers) -> jax.Array:
        """A row for each register."""
        if jnp.ndim(registers):
            return registers.reshape(-1, self.width)
        return lax.full((1, self.width), registers)

    def thread(self, fresh: bool = False) -> jax.Array:
        return jnp.arange(self.width, dtype=jnp.int32)

    def constants(self, numbers: Sequence[int]) -> jax.Array:
        return jnp.repeat(constant(numbers), self.width)

    def pick(self, arrays: Sequence[Registers], numbers: Sequence[int]) -> jax.Array:
        return taken(jnp.concatenate(list(map(self._table, arrays))), numbers).reshape(-1)

    def elementwise(self, equation: core.JaxprEqn, arrays: list[Registers]) -> Registers:
        return evaluator.Broadcasting().primitive(equation, arrays)[0]

    def scalar(self, register: jax.Array) -> jax.Array:
        return register[0]

    def shuffle(self, words: jax.Array, lanes: int | jax.Array) -> jax.Array:
        return self._table(words)[:, self.thread() ^ lanes].reshape(-1)

    def exchange(self, words: jax.Array, sources: jax.Array, far: bool, buffer: int) -> jax.Array:
        read = self._table(words).at[:, self._table(sources)].get(mode="fill", fill_value=-1)
        return read.swapaxes(0, 1).reshape(-1)

    def route(self, words: jax.Array, route: Route) -> jax.Array:
        own, size = self.thread() // self.per_block, self.per_block * route.size
        base, writes, reads = map(self._table, (route.base, route.writes, route.reads))
        writes = jnp.where(evaluator.inside(writes, (0, route.size)), base + writes, size)
        scratch = jnp.full((self.width // self.per_block, size), -1, jnp.int32)
        scratch = scratch.at[own, writes].set(self._table(words), mode="drop")
        read = scratch[own if route.blocks is None else self._table(route.blocks), base + reads]
        return jnp.where(evaluator.inside(reads, (0, route.size)), read, 0).reshape(-1)

    def print(self, text: str, values: Sequence[jax.Array], valid: jax.Array) -> None:
        def lines(valid: np.ndarray, *values: np.ndarray) -> None:
            for place in np.flatnonzero(valid):
                print(text % tuple(np.asarray(x)[place] for x in values))

        jax.debug.callback(lines, valid, *values)

    def barrier(self, far: bool) -> None:
        """These threads are always in step."""

    def _places(self, access: Access) -> tuple[jax.Array, jax.Array, jax.Array]:
        """By run, element and thread: its index, whether it is valid, and whether it faults."""
        first = sum(self._table(index) * stride for index, stride in access.terms)
        first = (first + self._table(self.constants(access.offsets)))[:, None]
        valid = self._table(access.valid)[:, None]
        is_sound = (first % access.length == 0) & evaluator.inside(first, (0, access.ref.size))
        return first + jnp.arange(access.length)[:, None], valid, valid & ~is_sound

    def load(self, access: Access) -> jax.Array:
        (index, valid, faults), dtype = self._places(access), access.ref.dtype
        read = jnp.where(valid, access.ref[...].reshape(-1)[index], jnp.zeros((), dtype))
        return jnp.where(faults.any(), _poison(dtype), read).reshape(-1)

    def unpack(self, words: jax.Array, dtype: np.dtype, length: int) -> jax.Array:
        return words

    def store(self, access: Access, value: jax.Array, add: bool) -> None:
        (index, valid, faults), ref = self._places(access), access.ref
        cells = ref[...].reshape(-1).at[jnp.where(valid, index, ref.size).reshape(-1)]
        written = (cells.add if add else cells.set)(value, mode="drop").reshape(ref.shape)
        ref[...] = jnp.where(faults.any(), _poison(ref.dtype), written)

    def mma(self, lhs: jax.Array, rhs: jax.Array, sums: jax.Array) -> jax.Array:
        # A lane is (g, t). It has row g of each half, and column g; it gets columns 2t and 2t + 1.
        depth, warps = 8 // lhs.dtype.itemsize, self.width // 32
        left = lhs.astype(sums.dtype).reshape(-1, 2, depth, warps, 8, 4)
        right = rhs.astype(sums.dtype).reshape(-1, depth, warps, 4, 2, 4)
        return sums + jnp.einsum("mhkwgt,nkwcet->mnhewgc", left, right).reshape(-1)


class SimulatedWarpgroup(Simulated):
    """One warpgroup under Mosaic's interpreter, where others write beside it."""

    def load(self, access: Access) -> jax.Array:
        if not access.is_written:
            return super().load(access)
        (index, valid, faults), ref = self._places(access), access.ref
        index = jnp.where(valid, index, ref.size).reshape(-1)

        def read(cells: Any, first: Any, values: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(values, cells[...], first, 0)

        values = _in_runs(ref, jnp.sort(index), read, jnp.zeros(index.shape, ref.dtype))
        return jnp.where(faults.any(), _poison(ref.dtype), values[jnp.argsort(jnp.argsort(index))])

    def store(self, access: Access, value: jax.Array, add: bool) -> None:
        (index, valid, faults), ref = self._places(access), access.ref
        index = jnp.where(valid, index, ref.size).reshape(-1)
        value = jnp.where(faults.any(), _poison(ref.dtype), value)[jnp.argsort(index)]

        def write(cells: Any, first: Any, _: None) -> None:
            own = lax.dynamic_slice_in_dim(value, first, cells.shape[0])
            with jax.named_scope("atomic" if add else "store"):
                cells[...] = own + cells[...] if add else own

        _in_runs(ref, jnp.sort(index), write, None)


def _in_runs[S](ref: Any, index: jax.Array, action: Callable[[Any, Any, S], S], start: S) -> S:
    """Visits the sorted indices that are inside `ref`, as `action(cells, first, state)`.

    Neighbours go together, for the race detector compares all pairs of accesses.
    """
    width = ref.shape[-1]
    lengths = [n for n in (64, 16, 4, 1) if n <= min(width, len(index))]

    def visit(length: int, first: Any, state: S) -> tuple[Any, S]:
        *row, column = jnp.unravel_index(index[first], ref.shape)
        return first + length, action(ref.at[(*row, pl.ds(column, length))], first, state)

    def longest(carry: tuple[Any, S]) -> tuple[Any, S]:
        at = index[carry[0]]
        rest = lax.dynamic_slice_in_dim(jnp.pad(index, (0, lengths[0])), carry[0], lengths[0])
        fits = [(rest[:n] == at + jnp.arange(n)).all() & (at % width + n <= width) for n in lengths]
        visits = [functools.partial(visit, n) for n in lengths]
        return lax.switch(jnp.argmax(jnp.stack(fits)), visits, *carry)

    count = (index < ref.size).sum()
    return lax.while_loop(lambda carry: carry[0] < count, longest, (jnp.int32(0), start))[1]
