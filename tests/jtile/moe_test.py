"""`moe`, against every expert applied to every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
from jtile import _targets
from jtile._products import routes
from pallas_kernels.space.device import Device
from tests import harness
from tests.harness import assert_equal, f64, integers, normal, running_on
from tests.jtile.nn_test import assert_close
from tests.jtile.sharding_test import collectives


def clamped(gate, up):
    """The gate of gpt-oss, with a lower limit so that small values reach it."""
    gate = jnp.minimum(gate, 1.5)
    return (jnp.clip(up, -1.5, 1.5) + 1) * gate * jax.nn.sigmoid(1.702 * gate)


def plain(x, choices, weights, w_gate, w_up, w_down, glu=None, activation=jax.nn.silu, **biases):
    chosen = jax.nn.one_hot(choices, len(w_down), dtype=bool)
    gate = jnp.einsum("...h,ehi->...ei", x, w_gate) + biases.get("b_gate", 0)
    up = jnp.einsum("...h,ehi->...ei", x, w_up) + biases.get("b_up", 0)
    hidden = glu(gate, up) if glu else activation(gate) * up
    each = jnp.einsum("...ei,eih->...eh", hidden, w_down) + biases.get("b_down", 0)
    return (each * jnp.where(chosen, weights[..., None], 0).sum(-2)[..., None]).sum(-2)


def operands(t=(20,), k=2, e=4, h=16, i=24, draw=normal, biases=()):
    """The choices, and the arrays that have gradients. Expert 1 is never chosen."""
    choices = np.random.default_rng(e).choice([-1, e + 3, 0, 0, *range(2, e)], (*t, k))
    shapes = {"x": (*t, h), "weights": (*t, k), "w_gate": (e, h, i), "w_up": (e, h, i)}
    shapes |= {"w_down": (e, i, h)} | {n: (e, h if n == "b_down" else i) for n in biases}
    arrays = {name: draw(shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    scale = 0.25 if draw is normal else 1
    return np.int32(choices), {n: x * x.dtype.type(scale) for n, x in arrays.items()}


def both_passes(function, choices, arrays, dout=None, **keywords):
    out, pull = jax.vjp(lambda own: function(choices=choices, **own, **keywords), arrays)
    return out, pull(jnp.cos(out) if dout is None else dout.astype(out.dtype))[0]


def jitted(function, choices, arrays, **keywords):
    return jax.jit(functools.partial(both_passes, function, **keywords))(choices, arrays)


def sparse(shape, seed):
    """So many zeros that every value in both passes is a small integer, and exact in bfloat16."""
    return integers(shape, seed=seed, bound=1) * (normal(shape, seed=seed) > 1)


class ValuesTest(parameterized.TestCase):
    @harness.cases(
        {"t": (70,), "k": 3, "h": 72, "i": 136},
        {"t": (2, 5), "h": 5, "i": 3, "biases": ("b_gate", "b_up", "b_down")},
        {"t": (), "k": 9, "e": 12, "biases": ("b_up",)},
        {"t": (300,), "k": 1, "e": 3, "h": 1, "i": 1},
        {"t": (3,), "k": 4, "e": 16, "h": 64, "i": 64, "biases": ("b_gate",)},
        backends=(*harness.BACKENDS, "xla"),
    )
    def test_both_passes_are_exact_on_small_integers(self, backend, **sizes):
        choices, arrays = operands(**sizes, draw=sparse)
        keywords = {"dout": sparse(arrays["x"].shape, 9), "glu": lambda gate, up: gate * (up + 1)}
        with running_on(backend):
            actual = both_passes(jtile.moe, choices, arrays, **keywords)
        wide = jax.tree.map(np.float32, arrays)
        jax.tree.map(assert_equal, actual, jitted(plain, choices, wide, **keywords))
        assert_equal(actual[1]["w_up"][1], np.zeros_like(arrays["w_up"][1]))

    @parameterized.parameters(
        (jnp.float32, {"glu": clamped}),
        (jnp.bfloat16, {}),
        (jnp.float16, {"activation": jax.nn.gelu}),
    )
    def test_it_is_as_accurate_as_plain_jax(self, dtype, keywords):
        choices, arrays = operands((90,), h=64, i=48)
        arrays = jax.tree.map(lambda x: x.astype(dtype), arrays)
        with jax.default_matmul_precision("highest"):
            exact = jitted(plain, choices, jax.tree.map(np.float32, arrays), **keywords)
        theirs = jitted(plain, choices, arrays, **keywords)
        with running_on(harness.KERNEL):
            ours = jitted(jtile.moe, choices, arrays, **keywords)
        for a, b, c in zip(*map(jax.tree.leaves, (ours, theirs, exact)), strict=True):
            self.assertEqual(a.dtype, dtype)
            error, allowed = (np.abs(f64(x) - f64(c)).max() for x in (a, b))
            self.assertLessEqual(error, 2 * allowed + 1e-5)

    @parameterized.parameters(harness.KERNEL, "xla")
    def test_a_padding_token_of_nan_reaches_nothing(self, backend):
        choices, arrays = operands(biases=("b_gate", "b_down"), draw=sparse)
        choices[3], dout = -1, sparse(arrays["x"].shape, 9)
        with running_on(backend):
            clean = jitted(jtile.moe, choices, arrays, dout=dout.copy())
            arrays["x"][3] = arrays["weights"][choices < 0] = dout[3] = np.nan
            jax.tree.map(assert_equal, jitted(jtile.moe, choices, arrays, dout=dout), clean)
        assert_equal(clean[0][3], np.zeros(16))

    def test_remat_changes_no_result(self):
        choices, arrays = operands()
        with jtile.use_backend(harness.KERNEL):
            actual, expected = (
                jitted(f, choices, arrays) for f in (jax.checkpoint(jtile.moe), jtile.moe)
            )
        assert_close(actual, expected)

    @parameterized.parameters(0, -1)
    def test_all_tokens_may_take_one_expert_or_none(self, expert):
        choices, arrays = operands((140,))
        choices[:] = expert
        with running_on(harness.KERNEL), jax.default_matmul_precision("highest"):
            assert_close(jitted(jtile.moe, choices, arrays), jitted(plain, choices, arrays))

    @parameterized.parameters({"t": (0,)}, {"k": 0}, {"i": 0})
    def test_an_axis_may_be_empty(self, **sizes):
        choices, arrays = operands(**sizes)
        with running_on(harness.KERNEL):
            assert_close(jitted(jtile.moe, choices, arrays), jitted(plain, choices, arrays))

    def test_a_choice_beyond_int32_names_no_expert(self):
        choices, arrays = operands()
        with jax.enable_x64(True):
            far = np.where(choices < 0, 2**32, np.int64(choices))
            assert_equal(jtile.moe(choices=far, **arrays), jtile.moe(choices=choices, **arrays))

    @harness.cases(
        {"formats": ["mxfp4"] * 3},
        {"formats": ["fp8_e4m3"] * 3, "block": (32, 32)},
        {"formats": ["int4", None, "int8"]},
    )
    def test_the_matrices_may_be_quantised(self, backend, formats, block=None):
        choices, arrays = operands((10,), h=64, i=64, biases=("b_up",))
        arrays = jax.tree.map(jnp.bfloat16, arrays)
        matrices = {
            name: jtile.quantize(w, format, block=block) if format else w
            for name, format in zip(("w_gate", "w_up", "w_down"), formats, strict=True)
            for w in [arrays.pop(name)]
        }
        dense = {
            n: w if isinstance(w, jax.Array) else jtile.dequantize(w) for n, w in matrices.items()
        }
        with running_on(backend):
            actual = both_passes(jtile.moe, choices, arrays, **matrices)
        expected = jitted(plain, choices, jax.tree.map(np.float32, arrays), **dense)
        for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            np.testing.assert_allclose(f64(a), b, atol=0.02 * np.abs(b).max())

    @harness.cases({"count": 300}, {"count": 4200}, backends=harness.BACKENDS[-1:])
    def test_the_sort_is_stable(self, backend, count):
        target = harness.TARGETS.get(backend) or _targets.Target("hopper", Device())
        choices = np.random.default_rng(0).integers(-2, 9, (count // 3, 3)).astype(np.int32)
        actual = jax.jit(lambda x: routes.sort(target, x, 7))(choices)
        jax.tree.map(np.testing.assert_array_equal, actual, routes.sort(None, choices, 7))

    @harness.needs_hopper
    def test_every_run_gives_the_same_bits(self):
        choices, arrays = operands((3000,), k=4, e=16, h=512, i=384)
        step = jax.jit(functools.partial(both_passes, jtile.moe))
        first, *others = (step(choices, jax.tree.map(jnp.bfloat16, arrays)) for _ in range(5))
        for other in others:
            jax.tree.map(np.testing.assert_array_equal, other, first)
        for a, b in zip(
            *map(jax.tree.leaves, (first, jitted(plain, choices, arrays))), strict=True
        ):
            self.assertLess(np.linalg.norm(f64(a) - b), 0.1 * np.linalg.norm(b))

    @parameterized.parameters(
        ({"choices": np.zeros((20, 2))}, "choices is float32; give the experts' numbers"),
        ({"choices": np.zeros(20, int)}, r"have shapes \(20, 16\), \(20,\)"),
        ({"weights": np.zeros((20, 4))}, r"weights has shape \(20, 4\).*\(20, 2\)"),
        ({"w_down": np.zeros((4, 16, 24))}, r"w_down has shape .* \[e, i, h\]"),
        ({"b_up": np.zeros(24)}, r"b_up has shape \(24,\)"),
        ({"activation": "silu"}, "'silu' is not a function"),
        ({"activation": jax.nn.softmax}, "must be elementwise"),
        ({"w_up": None}, "w_up is a NoneType"),
        ({"w_gate": np.zeros((4, 24, 16))}, "last two axes swapped"),
        ({"glu": jax.nn.silu}, r"glu\(gate, up\) failed"),
        ({"glu": clamped, "activation": jnp.tanh}, "give just one"),
    )
    def test_wrong_arguments_are_refused(self, changes, cause):
        choices, arrays = operands()
        with self.assertRaisesRegex((TypeError, ValueError), f"moe: .*{cause}"):
            jtile.moe(**{"choices": choices, **arrays, **changes})


class TransformationsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))
        self.enter_context(running_on(harness.KERNEL))
        self.choices, self.arrays = operands((4, 6), biases=("b_gate", "b_down"))

    def assert_alike(self, program):
        assert_close(
            *(jax.jit(functools.partial(program, f))(self.arrays) for f in (jtile.moe, plain))
        )

    def test_forward_mode_follows_every_operand(self):
        def program(moe, arrays):
            moves = jax.tree.map(jnp.sin, arrays)
            return jax.jvp(lambda own: moe(choices=self.choices, **own), [arrays], [moves])

        self.assert_alike(program)

    def test_second_derivatives_work(self):
        def program(moe, arrays):
            gradient = jax.grad(lambda own: (moe(choices=self.choices, **own) ** 2).sum())
            return jax.grad(lambda own: (gradient(own)["weights"] ** 2).sum())(arrays)

        self.assert_alike(program)

    def test_gradients_may_be_taken_for_each_example(self):
        def program(moe, arrays):
            def one(choices, x, weights):
                return both_passes(moe, choices, arrays | {"x": x, "weights": weights})

            return jax.vmap(one)(self.choices, arrays["x"], arrays["weights"])

        self.assert_alike(program)

    def test_the_activation_may_have_a_learnt_scalar_and_a_custom_derivative(self):
        @jax.custom_vjp
        def steep(x):
            return jnp.tanh(x)

        steep.defvjp(lambda x: (steep(x), x), lambda x, dy: (3 * x * dy,))

        def program(moe, arrays):
            def loss(beta, arrays):
                return moe(
                    choices=self.choices, **arrays, activation=lambda x: steep(beta * x)
                ).sum()

            return jax.grad(loss, (0, 1))(0.7, arrays)

        self.assert_alike(program)

    def test_only_the_two_branches_are_saved_beside_the_operands(self):
        choices, arrays = operands()
        with harness.one_device():
            _, pull = jax.vjp(lambda own: jtile.moe(choices=choices, **own), arrays)
        known = {x.shape for x in (choices, *arrays.values())}
        self.assertEqual(
            [x.shape for x in jax.tree.leaves(pull) if x.shape not in known], [(20, 2, 24)] * 2
        )

    def test_xla_moves_no_rows(self):
        choices, arrays = jax.tree.map(jnp.asarray, operands((64,), h=128, i=256))
        arrays = jax.tree.map(jnp.bfloat16, arrays)
        with jtile.use_backend("hopper"), harness.one_device():
            traced = jax.jit(functools.partial(both_passes, jtile.moe)).trace(choices, arrays)
            lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        moves = [x for x in lines if "stablehlo.gather" in x or "stablehlo.scatter" in x]
        for line in moves:
            self.assertIn("slice_sizes = array<i64: 1>", line)
        self.assertNotEmpty(moves)


TOKENS = {"x": P("a", "b")}
HIDDEN = {"x": P("a"), "w_gate": P(None, None, "b"), "w_up": P(None, None, "b")}
HIDDEN |= {"w_down": P(None, "b"), "b_up": P(None, "b")}
EXPERTS = {"x": P("a")} | dict.fromkeys(("w_gate", "w_up", "w_down", "b_up"), P("b"))


@absltest.skipIf(harness.ON_HOPPER, "needs four devices")
class ShardingTest(parameterized.TestCase):
    def placed(self, kind, specs):
        self.enter_context(jax.default_matmul_precision("highest"))
        self.enter_context(running_on("interpret"))
        choices, arrays = operands((4, 6), biases=("b_up", "b_down"))
        expected = jitted(plain, choices, arrays)
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
        self.enter_context(jax.set_mesh(mesh))
        specs = {"weights": specs.get("x", P()), "choices": specs.get("x", P())} | specs
        placed = {
            name: jax.device_put(x, NamedSharding(mesh, specs.get(name, P())))
            for name, x in {"choices": choices, **arrays}.items()
        }
        return placed.pop("choices"), placed, expected

    @parameterized.product(kind=[AxisType.Explicit, AxisType.Auto], specs=[TOKENS, HIDDEN, EXPERTS])
    def test_tokens_hidden_features_and_experts_may_be_split(self, kind, specs):
        choices, arrays, expected = self.placed(kind, specs)
        assert_close(jitted(jtile.moe, choices, arrays), expected)
        forward = jax.jit(lambda choices, own: jtile.moe(choices=choices, **own))
        assert_close(forward(choices, arrays), expected[0])
        program = forward.lower(choices, arrays).compile().as_text()
        self.assertNotRegex(program, "all-gather|all-to-all|collective-permute")

    @parameterized.product(
        kind=[AxisType.Explicit, AxisType.Auto],
        tokens=[P("b"), P("a", "b"), P(("a", "b"))],
        is_skewed=[False, True],
    )
    def test_tokens_go_to_the_experts_and_no_weights_move(self, kind, tokens, is_skewed):
        choices, arrays, _ = self.placed(kind, EXPERTS | {"x": tokens})
        choices = 0 * choices + 3 if is_skewed else choices  # Every row goes to one device.
        del arrays["b_down"]
        step = jax.jit(functools.partial(both_passes, jtile.moe))
        compiled = step.lower(choices, arrays).compile()
        with jax.set_mesh(None):
            expected = jitted(plain, *jax.device_get((choices, arrays)))
        assert_close(compiled(choices, arrays), expected)
        sizes, t = collectives(compiled), choices.size // 2 // (2 if "a" in str(tokens) else 1)
        self.assertContainsSubset(sizes, {"all-gather", "reduce-scatter", "all-reduce"})
        self.assertLessEqual(sizes["all-gather"], t * (3 * 16 + 4 * 2))  # x, twice; dout; routes.
        self.assertEqual(sizes["reduce-scatter"], t // 2 * (2 * 16 + 2))
        self.assertEqual("all-reduce" in sizes, "a" in str(tokens))  # Replicas' gradients.

    def test_a_backward_pass_may_split_the_tokens_in_another_way(self):
        choices, arrays, expected = self.placed(AxisType.Auto, TOKENS)
        out, pull = jax.jit(
            lambda own: jax.vjp(lambda own: jtile.moe(choices=choices, **own), own)
        )(arrays)
        pull, dout = jax.device_put((pull, jnp.cos(out)), P())
        assert_close(jax.jit(lambda pull, dout: pull(dout)[0])(pull, dout), expected[1])

    def test_devices_may_each_hold_some_experts_inside_shard_map(self):
        choices, arrays, expected = self.placed(AxisType.Explicit, EXPERTS | {"b_down": P("b")})
        specs = jax.tree.map(lambda x: x.sharding.spec, (choices, arrays))

        @jax.shard_map(in_specs=specs, out_specs=P("a"))
        def parallel(choices, own):
            return jax.lax.psum(
                jtile.moe(choices=choices - 2 * jax.lax.axis_index("b"), **own), "b"
            )

        assert_close(
            jitted(lambda choices, **own: parallel(choices, own), choices, arrays), expected
        )


if __name__ == "__main__":
    absltest.main()
