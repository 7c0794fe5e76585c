import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from tests import harness
from tests.harness import assert_equal, by_rows, f64, integers, membership, running_on

Numbers = lax.RaggedDotDimensionNumbers
CONTRACTING = Numbers((((0,), (0,)), ((), ())), (0,), ())
EVERYWHERE = (*harness.BACKENDS, "xla")


def by_groups(x, dy, sizes):
    return np.einsum("mg,mk,mn->gkn", membership(sizes, len(x)), f64(x), f64(dy), optimize=True)


def with_gradients(x, w, sizes, dy):
    y, pull_back = jax.vjp(lambda x, w: jtile.ragged_dot(x, w, sizes), x, w)
    return y, *pull_back(dy)


class RaggedTest(parameterized.TestCase):
    def check(self, backend, m, k, n, sizes, dtype=jnp.bfloat16):
        x, w, dy = (integers(s, dtype) for s in ((m, k), (len(sizes), k, n), (m, n)))
        inside = membership(sizes, m)
        poisoned = [np.where(inside.any(1)[:, None], a, np.nan).astype(dtype) for a in (x, dy)]
        unused = np.where(inside.any(0)[:, None, None], w, np.nan).astype(dtype)
        with running_on(backend):
            y, dx, dw = with_gradients(
                poisoned[0], w if backend == "xla" else unused, np.int32(sizes), poisoned[1]
            )
        assert_equal(y, by_rows(x, w, sizes))
        assert_equal(dx, by_rows(dy, w.swapaxes(1, 2), sizes))
        assert_equal(dw, by_groups(x, dy, sizes))

    @harness.cases(
        dict(m=16, k=64, n=32, sizes=[8, 0, 8, 0]),
        dict(m=256, k=72, n=136, sizes=[100, 60]),
        dict(m=90, k=60, n=33, sizes=[-5, 31, 2**31 - 1, 2**31 - 1, 7]),
        backends=EVERYWHERE,
    )
    def test_rows_and_weights_outside_every_group_count_for_nothing(self, backend, **case):
        self.check(backend, **case)

    @parameterized.parameters(8, 32)
    def test_more_groups_than_rows(self, rows):
        sizes = np.random.default_rng(rows).multinomial(rows, np.ones(128) / 128)
        self.check(harness.KERNEL, rows, 64, 32, sizes)

    @harness.on_every_backend
    def test_float32_whose_ragged_axis_must_be_contiguous(self, backend):
        self.check(backend, 75, 32, 40, [13, 0, 50], jnp.float32)

    @parameterized.parameters(range(12 if harness.ON_HOPPER else 3))
    def test_random_groups(self, seed):
        rng = np.random.default_rng(seed)
        m, k, n, groups = (int(rng.integers(1, most)) for most in (900, 200, 300, 9))
        self.check(
            harness.KERNEL, m, k, n, rng.multinomial(m, rng.dirichlet([0.5] * (groups + 1)))[1:]
        )

    @harness.cases(
        dict(plan=dict(tile=(64, 64, 64), warpgroups=(2, 1, 1), cluster=(1, 2, 1))),
        dict(plan=dict(tile=(24, 64, 64), warpgroups=(1, 2, 1), blocks_per_sm=0)),
        dict(plan=dict(tile=(64, 64, 32), warpgroups=(2, 1, 1), pingpong=True, snake=1)),
        dict(plan=dict(tile=(64, 64, 32), warpgroups=(1, 1, 2))),
    )
    def test_any_plan_cuts_ragged_rows(self, backend, plan):
        x, w, sizes = integers((200, 128)), integers((3, 128, 136)), np.int32([3, 0, 150])
        with running_on(backend):
            y = jtile.ragged_dot(x, w, sizes, plan=jtile.MatmulPlan(**plan))
        assert_equal(y, by_rows(x, w, sizes))

    @harness.on_every_backend
    def test_a_ragged_contraction_can_be_split(self, backend):
        x, dy, sizes = integers((300, 64)), integers((300, 72)), np.int32([3, 0, 250])
        plan = jtile.MatmulPlan(
            tile=(64, 64, 64), warpgroups=(1, 1, 1), split_k=2, interleaved=True
        )
        with running_on(backend):
            dw = jtile.ragged_dot_general(x, dy, sizes, CONTRACTING, plan=plan)
        assert_equal(dw, by_groups(x, dy, sizes))

    @harness.cases(
        dict(shapes=((24, 16), (8, 16, 3), (3,)), numbers=((([1], [1]), ([], [])), [0], [2])),
        dict(shapes=((16, 24), (3, 16, 8), (3,)), numbers=((([0], [1]), ([], [])), [1], [0])),
        dict(
            shapes=((2, 24, 16), (3, 2, 16, 8), (2, 3)),
            numbers=((([2], [2]), ([0], [1])), [1], [0]),
        ),
        dict(shapes=((2, 24, 16), (3, 16, 8), (3,)), numbers=((([2], [1]), ([], [])), [1], [0])),
        dict(shapes=((2, 16, 24), (2, 24, 8), (2, 3)), numbers=((([2], [1]), ([0], [0])), [2], [])),
        dict(shapes=((24, 5, 16), (24, 16, 8), (3,)), numbers=((([2], [1]), ([0], [0])), [0], [])),
        backends=(harness.KERNEL, "xla"),
    )
    def test_general_dimension_numbers_are_read_as_lax_reads_them(self, backend, shapes, numbers):
        lhs, rhs, numbers = integers(shapes[0]), integers(shapes[1]), Numbers(*numbers)
        sizes = np.int32([[5, 0, 19], [9, 14, 1]])[0 if len(shapes[2]) == 1 else ...]
        with jax.default_device(jax.devices("cpu")[0]):
            expected = lax.ragged_dot_general(lhs, rhs, sizes, numbers)
        with running_on(backend):
            assert_equal(jtile.ragged_dot_general(lhs, rhs, sizes, numbers), expected)

    @harness.on_every_backend
    def test_gated_experts(self, backend):
        x, sizes = integers((90, 64)), np.int32([20, 0, 61])
        gate, up = (integers((3, 64, 72), seed=seed) for seed in range(2))
        with running_on(backend):
            y = jtile.gated_matmul(x, gate, up, activation=jax.nn.relu, group_sizes=sizes)
        assert_equal(y, np.maximum(by_rows(x, gate, sizes), 0) * by_rows(x, up, sizes))

    @parameterized.parameters([((0, None, None),), ((None, 1, None),), ((0, None, 0),)])
    def test_vmap_is_a_loop(self, in_axes):
        xs, ws, sizes = (
            integers((2, 24, 16)),
            integers((3, 2, 16, 8)),
            np.int32([[5, 0, 9], [9, 14, 1]]),
        )
        each = [(xs[n], ws[:, n], sizes[n]) for n in range(2)]
        args = [
            first if axis is None else x
            for x, first, axis in zip((xs, ws, sizes), each[0], in_axes, strict=True)
        ]
        loop = [
            by_rows(*(each[n * (axis is not None)][i] for i, axis in enumerate(in_axes)))
            for n in range(2)
        ]
        with running_on(harness.KERNEL):
            assert_equal(jax.vmap(jtile.ragged_dot, in_axes)(*args), np.stack(loop))

    def test_second_derivatives_match_lax(self):
        x, w, sizes = (
            integers((24, 16), "f", bound=1),
            integers((3, 16, 8), "f", bound=1),
            np.int32([5, 0, 19]),
        )

        def curvature(dot):
            first = jax.grad(lambda x, w: (dot(x, w, sizes) ** 2).sum() / 2, (0, 1))
            return jax.grad(lambda x, w: sum(g.sum() for g in first(x, w)), (0, 1))(x, w)

        mask = membership(sizes, 24).astype("f")
        expected = curvature(
            lambda x, w, _: jnp.einsum("mg,mk,gkn->mn", mask, x, w, precision="highest")
        )
        with running_on(harness.KERNEL):
            jax.tree.map(assert_equal, curvature(jtile.ragged_dot), expected)

    @parameterized.parameters((0, 16, 8, 2), (8, 0, 8, 2), (8, 16, 8, 0))
    def test_empty_operands_give_zeros(self, m, k, n, groups):
        with running_on(harness.KERNEL):
            y = jtile.ragged_dot(integers((m, k)), integers((groups, k, n)), jnp.ones(groups, int))
        assert_equal(y, np.zeros((m, n)))

    @parameterized.parameters(
        (dict(group_sizes=np.ones(3)), TypeError, "ragged_dot: group_sizes is float32"),
        (dict(group_sizes=[1, 2]), TypeError, r"ragged_dot: .*\(3, 16, 8\) and \(2,\)"),
        (dict(rhs=np.ones((16, 8))), TypeError, r"give \[m, k\], \[g, k, n\] and \[g\]"),
        (dict(rhs=np.ones((3, 9, 8))), TypeError, "must have equal sizes"),
        (dict(group_offset=np.zeros(1)), NotImplementedError, "group_offset"),
    )
    def test_bad_arguments_are_named(self, changes, error, message):
        call = functools.partial(
            jtile.ragged_dot, lhs=np.ones((8, 16)), rhs=np.ones((3, 16, 8)), group_sizes=[1, 2, 3]
        )
        with self.assertRaisesRegex(error, message):
            call(**changes)


if __name__ == "__main__":
    absltest.main()
