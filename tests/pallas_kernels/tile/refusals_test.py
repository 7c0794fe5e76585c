"""Mistakes in a kernel get an error that names the call, the cause and the remedy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from tests import kernels
from tests.kernels import D, K, M, N

X = jax.ShapeDtypeStruct((128, 128), jnp.bfloat16)


def trace(body, levels=None, inputs=(X, X)):
    kernel = jtile.kernel(levels or kernels.levels(), a=(M, K), b=(K, N), out=(M, N))(body)
    jax.eval_shape(functools.partial(kernel, backend="hopper"), *inputs)


def in_step(action):
    return lambda a, b, out: jtile.pipelined(a, b)(lambda a, b: action(a, b, out))


def stage_after_its_loop(a, b, out):
    stages = []
    jtile.pipelined(a, b)(lambda a, b: stages.append(a))
    stages[0].load()


def bounds_from_values(a, b, out):
    acc = out.accumulator(a, b)
    count = jtile.pipelined(a, carry=0)(lambda a, count: count + 1)
    jtile.pipelined(a.within(K, 0, count), b)(acc.mma)
    acc.drain_into(out)


def sorted_in_registers(a, b, out):
    out.store(jnp.sort(out.accumulator(a, b).value))


class RefusalsTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda a, b, out: out.accumulator(a, b).mma(a, b), "mma: a spans every step"),
        (lambda a, b, out: a.store(0), "store: .* is not an output"),
        (lambda a, b, out: out.load(), "load: out is an output"),
        (lambda a, b, out: out.store(jnp.zeros((3, 3))), r"must broadcast to \(64, 64\)"),
        (lambda a, b, out: out.store(jnp.asarray(np.ones((64, 64)))), "closes over arrays"),
        (lambda a, b, out: None, "never writes out"),
        (lambda a, b, out: a.within(N, 0, 1), "within: a has no axis n"),
        (lambda a, b, out: a.within(K, 0, 0.5), "must be an integer scalar"),
        (lambda a, b, out: a.at({K: 3}), "at: the levels cut k"),
        (lambda a, b, out: jtile.span(D), "not an axis of this kernel"),
        (lambda a, b, out: jtile.pipelined(out), "no walk is left"),
        (lambda a, b, out: out.accumulator(a, b, semiring=jtile.MIN_PLUS), "sum-product only"),
        (lambda a, b, out: out.accumulator(a, b, "fast"), "unknown instruction"),
        (
            lambda a, b, out: jtile.pipelined(a, carry=jnp.zeros(3))(lambda a, c: c[:2]),
            "takes a carry",
        ),
        (
            lambda a, b, out: lax.cond(True, *[lambda: jtile.pipelined(a)(print)] * 2),
            "under lax.cond",
        ),
        (in_step(lambda a, b, out: out.store(0)), "every step would write the same cells"),
        (in_step(lambda a, b, out: a.within(K, 0, 1)), "already staged"),
        (
            in_step(lambda a, b, out: jtile.accumulator(M, N).mma(a.load().astype("f"), b)),
            "one dtype",
        ),
        (in_step(lambda a, b, out: a[...]), "a is a window on memory.*load"),
        (in_step(lambda a, b, out: 2 * a), "a is a window on memory.*load"),
        (in_step(lambda a, b, out: jnp.ones(64) + a), "a is a window on memory.*load"),
        (stage_after_its_loop, "a step that has ended"),
        (bounds_from_values, "placed by a loaded or carried value"),
        (sorted_in_registers, "primitive 'sort'"),
    )
    def test_a_mistake_in_the_body_is_refused_at_trace_time(self, body, message):
        with self.assertRaisesRegex((ValueError, TypeError, NotImplementedError), message):
            trace(body)

    @parameterized.parameters(
        (lambda x, rows: x.load().T, "writing 'out'"),
        (
            lambda x, rows: jnp.concatenate([x.load().T[:, 32:], x.load().T[:, :32]], 1),
            "writing 'out'",
        ),
        (lambda x, rows: x.load() * rows.load(), "'mul'"),
        (lambda x, rows: jnp.where(x.mask(), x.load() - x.load().max(1), 0), "'sub'"),
        (lambda x, rows: jtile.coordinates(N, M)[0] + x.load(), "'add'"),
    )
    def test_values_along_one_axis_are_not_laid_along_another(self, value, where):
        levels = jtile.Levels.leaf({M: 64, N: 64}).blocks(M, N)
        kernel = jtile.kernel(levels, x=(M, N), rows=M, out=(M, N))
        with self.assertRaisesRegex(ValueError, f"{where} lays values along"):
            jax.eval_shape(kernel(lambda x, rows, out: out.store(value(x, rows))), X, jnp.ones(128))

    def test_axes_that_pass_down_whole_may_stand_for_each_other(self):
        levels, x = jtile.Levels.leaf({M: 64}).blocks(M), np.arange(128 * 8.0).reshape(128, 8)
        kernel = jtile.kernel(levels, a=(M, N), b=(M, K), out=(M, N))
        out = kernel(lambda a, b, out: out.store(a.load() + b.load()))(x, x)
        np.testing.assert_array_equal(out, 2 * x)

    def test_a_whole_axis_may_stand_for_a_tiles_places_along_another(self):
        kernel = jtile.kernel(
            jtile.Levels.leaf({M: 64, N: 8}).blocks(M, N), x=(M, N), s=K, out=(M, N)
        )
        scaled = kernel(lambda x, s, out: out.store(x.load() * s.load()))
        np.testing.assert_array_equal(
            scaled(np.ones((2, 16)), np.arange(8.0))[0], np.arange(16) % 8
        )

    @parameterized.parameters(
        (lambda: jtile.axes(["a", "b"]), "in one string"),
        (lambda: jtile.Levels.leaf({jtile.axes("m"): 8}), "unpack"),
        (
            lambda: jtile.Levels.leaf({M: 8}).blocks(M, reverse=True),
            "reverse is True; give an axis",
        ),
        (lambda: jtile.kernel(kernels.levels(), a=jtile.Table), "jtile.TABLE"),
    )
    def test_a_mistake_in_a_declaration_is_refused(self, declare, message):
        self.assertRaisesRegex(TypeError, message, declare)

    def test_a_wgmma_tile_must_be_held_by_a_whole_warpgroup(self):
        levels = jtile.Levels.leaf({M: 16, N: 64, K: 64}).warps({M: 4}).walk_every(K).blocks(M, N)
        with self.assertRaisesRegex(ValueError, "held by a whole warpgroup"):
            trace(lambda a, b, out: out.accumulator(a, b), levels)

    @parameterized.parameters(
        ((X, jax.ShapeDtypeStruct((60, 8), X.dtype)), "along k, 128 and 60, must be equal"),
        ((X, jax.ShapeDtypeStruct((128,), X.dtype)), r"its axes are \(k, n\)"),
        ((X, jax.ShapeDtypeStruct((128, 0), X.dtype)), "non-empty"),
        ((X, X, X), "pass inputs by position"),
    )
    def test_operands_that_do_not_fit_are_refused(self, inputs, message):
        with self.assertRaisesRegex((ValueError, TypeError), f"gemm: .*{message}"):
            jax.eval_shape(kernels.gemm, *inputs)

    def test_the_language_is_refused_outside_a_kernel(self):
        with self.assertRaisesRegex(RuntimeError, "no kernel is being traced"):
            jtile.accumulator(M, N)

    def test_every_parameter_needs_axes(self):
        with self.assertRaisesRegex(TypeError, "declare the axes of each parameter"):
            jtile.kernel(kernels.levels(), a=(M, K))(lambda a, out: None)


if __name__ == "__main__":
    absltest.main()
