"""What a chunked recurrence needs: a tile's rows paired with each other, and a carried state."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from tests import harness
from tests.harness import assert_equal, f64, integers, running_on

M, N, D, E, C = jtile.axes("m n d e c")
CHUNKS = jtile.Levels.leaf({M: 64, N: 64}).walk_every(M)


class ChunksTest(parameterized.TestCase):
    @harness.on_every_backend
    def test_a_state_is_either_operand_and_a_renamed_stage_pairs_its_own_rows(self, backend):
        @jtile.kernel(CHUNKS, {N: 64}, k=(M, D), v=(M, E), out=(M, E), states=(C, D, E))
        def attend(k, v, out, states):
            state = jtile.accumulator(D, E)

            @jtile.pipelined({"k": k, "v": v}, None, out, carry=0)
            def _(tiles, nothing, out, number):
                assert nothing is None
                k, v = tiles["k"], tiles["v"]
                scores, acc = jtile.accumulator(M, N), jtile.accumulator(M, E)
                scores.mma(k, k.renamed(M, N))
                acc.mma(k, state)
                acc.mma(scores, v.renamed(M, N))
                acc.drain_into(out)
                state.mma(k, v)
                state.drain_into(states.at({C: number}))
                return number + 1

        k, v = integers((100, 64), bound=1), integers((100, 16), bound=1)
        with running_on(backend):
            out, states = attend(k, v, out="f4", states=jax.ShapeDtypeStruct((2, 64, 16), "f4"))
        chunk, (k, v) = np.arange(100) // 64, map(f64, (k, v))
        assert_equal(out, (k @ k.T * (chunk[:, None] >= chunk)) @ v)
        assert_equal(states, np.stack([k[:64].T @ v[:64], k.T @ v]))

    @harness.on_every_backend
    def test_a_square_tile_is_multiplied_by_itself_either_way_round(self, backend):
        @jtile.kernel(CHUNKS, x=(M, N), w=M, out=(M, N))
        def squares(x, w, out):
            @jtile.pipelined(x, w, out)
            def _(x, w, out):
                acc = jtile.accumulator(M, N)
                acc.mma(x.load(), x)
                acc.mma(x.load(), x.renamed(M, N))
                own = w.renamed(M, N)
                out.store(jnp.where(own.mask(M, N), acc.value * own.load(M, N), -1))

        x, w = integers((60, 64)), integers((60,), jnp.float32)
        with running_on(backend):
            out = squares(x, w, out="f4")
        x = np.pad(f64(x), ((0, 4), (0, 0)))
        assert_equal(
            out, np.pad((x @ (x + x.T))[:60, :60] * w, ((0, 0), (0, 4)), constant_values=-1)
        )

    def test_a_name_of_another_extent_is_refused(self):
        @jtile.kernel(jtile.Levels.leaf({M: 64}), x=(M, D), out=(M, D))
        def wrong(x, out):
            out.store(x.renamed(M, D).load())

        with self.assertRaisesRegex(ValueError, "renamed: .* cannot call m d, .* extent of 32"):
            wrong(integers((64, 32)))


if __name__ == "__main__":
    absltest.main()
