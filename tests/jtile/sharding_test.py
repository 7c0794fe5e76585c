"""Products on several host devices, against the values and collectives of `jnp`."""

import collections
import functools
import os
import re
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
from tests import harness, kernels
from tests.harness import assert_equal, integers
from tests.kernels import K, M

# The specs of x [batch, m, k], w [k, n] and the result.
LAYOUTS = {
    "data": (P("d"), P(), P("d")),
    "data_and_sequence": (P("d", "t"), P(), P("d", "t")),
    "column": (P(), P(None, "t"), P(None, None, "t")),
    "row": (P(None, None, "t"), P("t"), P()),
    "row_scattered": (P(None, None, "t"), P("t"), P(None, "t")),
    "fsdp": (P("d"), P("d"), P("d")),
    "fsdp_on_columns": (P("d"), P(None, "d"), P("d")),
    "fsdp_and_column": (P("d"), P("d", "t"), P("d", None, "t")),
}
KINDS = {"automatic": (AxisType.Auto,) * 2, "explicit": (AxisType.Explicit,) * 2}
X, W, BIAS = (integers(shape, jnp.float32) for shape in ((4, 16, 32), (32, 8), (8,)))

matmul = functools.partial(jtile.matmul, backend="interpret")


def mesh_of(types):
    return jax.make_mesh((2, 2), ("d", "t"), types, devices=jax.devices("cpu"))


def collectives(compiled):
    """The elements that each kind of collective produces."""
    sizes = collections.Counter()
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    for types, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        for shape in re.findall(r"\[([\d,]*)\]", types):
            sizes[kind] += functools.reduce(int.__mul__, map(int, re.findall(r"\d+", shape)), 1)
    return sizes


def step(product, x, w, dy):
    y, pull_back = jax.vjp(product, x, w)
    return y, *pull_back(dy)


class MixedMeshTest(parameterized.TestCase):
    @parameterized.parameters(jax.nn.gelu, jax.nn.relu, jax.nn.silu)
    def test_fused_products_have_gradients(self, activation):
        def ours(x, w):
            gated = jtile.gated_matmul(x, w, -w, activation=activation)
            return matmul(x, w, activation=activation, epilogue=jnp.add, epilogue_args=(gated,))

        expected = step(lambda x, w: activation(x @ w) * (1 - x @ w), X, W, X @ W)
        with jax.set_mesh(mesh_of((AxisType.Explicit, AxisType.Auto))):
            x, dy = jax.device_put([X, X @ W], P("d"))
            actual = jax.jit(functools.partial(step, ours))(x, W, dy)
        for pair in zip(actual, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=0.05)


class ShardingTest(parameterized.TestCase):
    def compare(self, ours, theirs, layout, types):
        mesh, specs = mesh_of(types), LAYOUTS[layout]
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        args = jax.device_put([X, W, X @ W], shardings)
        sharded = {"out_sharding": specs[2]} if mesh.explicit_axes == mesh.axis_names else {}
        with jax.set_mesh(mesh):
            programs = [
                jax.jit(
                    functools.partial(step, functools.partial(f, **sharded)),
                    out_shardings=(shardings[2], *shardings[:2]),
                )
                .lower(*args)
                .compile()
                for f in (ours, theirs)
            ]
            jax.tree.map(assert_equal, *(program(*args) for program in programs))
        used, allowed = map(collectives, programs)
        self.assertContainsSubset(used, allowed)
        self.assertLessEqual(used.total(), allowed.total())

    @parameterized.product(layout=list(LAYOUTS), kind=list(KINDS))
    def test_no_collective_beyond_those_of_jnp(self, layout, kind):
        self.compare(matmul, jnp.matmul, layout, KINDS[kind])

    @parameterized.product(layout=["column", "row", "fsdp"], kind=list(KINDS))
    def test_an_epilogue_runs_after_the_sum_across_devices(self, layout, kind):
        self.compare(
            functools.partial(matmul, bias=BIAS, activation=jax.nn.relu),
            lambda x, w, **sharded: jax.nn.relu(jnp.matmul(x, w, **sharded) + BIAS),
            layout,
            KINDS[kind],
        )

    def test_a_mesh_may_mix_explicit_and_automatic_axes(self):
        self.compare(matmul, jnp.matmul, "data", (AxisType.Explicit, AxisType.Auto))

    @absltest.skipIf(harness.ON_HOPPER, "the default backend has one device")
    def test_in_shardings_alone_gather_nothing(self):
        mesh = mesh_of(KINDS["automatic"])
        program = jax.jit(
            matmul, in_shardings=[NamedSharding(mesh, s) for s in LAYOUTS["data"][:2]]
        )
        assert_equal(program(X, W), X @ W)
        self.assertEmpty(collectives(program.lower(X, W).compile()))

    def test_inside_shard_map_a_replicated_scalar_is_differentiated_as_an_argument(self):
        def gradient(product):
            mesh = mesh_of(KINDS["automatic"])
            layer = jax.shard_map(product, mesh=mesh, in_specs=(P("d"), P(), P()), out_specs=P("d"))
            return jax.jit(jax.grad(lambda s: layer(X, W, s).sum()))(2.0)

        passed = gradient(lambda x, w, s: matmul(x, w, epilogue=jnp.multiply, epilogue_args=(s,)))
        assert_equal(passed, (X @ W).sum())
        with self.assertRaisesRegex(NotImplementedError, "pass the scalar in epilogue_args"):
            gradient(lambda x, w, s: matmul(x, w, epilogue=lambda y: y * s))

    @parameterized.parameters("data", "column", "row")
    def test_shard_map_with_its_checks_on(self, layout):
        x_spec, w_spec, out_spec = LAYOUTS[layout]

        def gradient(product):
            @jax.shard_map(
                mesh=mesh_of(KINDS["automatic"]), in_specs=(x_spec, w_spec), out_specs=out_spec
            )
            def layer(x, w):
                return lax.psum(product(x, w), "t") if layout == "row" else product(x, w)

            return jax.jit(jax.value_and_grad(lambda x, w: layer(x, w).sum(), (0, 1)))(X, W)

        jax.tree.map(assert_equal, gradient(matmul), gradient(jnp.matmul))
        fused = functools.partial(matmul, epilogue=lambda y: jax.nn.relu(y) * 2)
        jax.tree.map(assert_equal, gradient(fused), gradient(lambda x, w: jax.nn.relu(x @ w) * 2))

    def test_shard_map_over_some_axes_of_an_automatic_mesh(self):
        with jax.set_mesh(mesh_of(KINDS["automatic"])):
            layer = jax.shard_map(
                matmul, in_specs=(P("d"), P()), out_specs=P("d"), axis_names={"d"}
            )
            assert_equal(jax.jit(layer)(X, jax.device_put(W, P(None, "t"))), X @ W)

    def test_vmap_keeps_an_explicit_sharding(self):
        with jax.set_mesh(mesh_of(KINDS["explicit"])):
            out = jax.vmap(matmul, (0, None))(
                jax.device_put(X, P("d", "t")), jax.device_put(W, P())
            )
        self.assertEqual(out.sharding.spec, P("d", "t", None))
        assert_equal(out, X @ W)

    @parameterized.parameters(*KINDS)
    def test_a_users_kernel_is_split_along_the_axes_that_it_allows(self, kind):
        gemm = kernels.gemm.with_levels(kernels.levels())
        with jax.set_mesh(mesh_of(KINDS[kind])), jtile.use_backend("interpret"):
            args = jax.device_put(X[0], P("d", "t")), jax.device_put(W, P("t"))
            for axes, expected in (((), {"all-gather"}), ((M, K), {"all-reduce"})):
                gemm.defsharding(*axes)
                program = jax.jit(lambda a, b: gemm(a, b)).lower(*args).compile()
                assert_equal(program(*args), X[0] @ W)
                self.assertEqual(collectives(program).keys(), expected)

    @parameterized.parameters(*LAYOUTS)
    def test_the_hopper_path_lowers_for_an_abstract_mesh_of_eight_h100s(self, layout):
        device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")
        mesh = jax.sharding.AbstractMesh(
            (4, 2), ("d", "t"), KINDS["explicit"], abstract_device=device
        )
        shapes, specs = [(8, 512, 1024), (1024, 2048), (8, 512, 2048)], LAYOUTS[layout]
        args = [
            jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=NamedSharding(mesh, p))
            for s, p in zip(shapes, specs, strict=True)
        ]
        with jax.sharding.use_abstract_mesh(mesh):
            program = jax.jit(
                functools.partial(step, functools.partial(jtile.matmul, out_sharding=specs[2]))
            )
            text = jax.export.export(program, platforms=["cuda"])(*args).mlir_module()
        self.assertGreaterEqual(text.count("@mosaic_gpu"), 3)
        self.assertNotIn("dot_general", text)

    def test_a_monoid_whose_identity_is_computed_traces_under_an_abstract_mesh(self):
        monoid = jtile.Monoid("max", jnp.maximum, lambda dtype: jnp.array(-jnp.inf, dtype))
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((8,), ("d",))):
            result = jax.eval_shape(lambda x: jtile.reduce(x, monoid, 1), X)
        self.assertEqual(result.shape, (4, 32))

    def test_a_second_process_hits_the_compilation_cache_on_an_explicit_mesh(self):
        script = f"""
import jax, jax.numpy as jnp, jtile
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("d",))):
    x, w = (jax.ShapeDtypeStruct((64, 64), jnp.bfloat16, sharding=jax.P(s)) for s in ("d", None))
    jax.jit(lambda x, w: jtile.matmul(x, w, backend={harness.KERNEL!r})).lower(x, w).compile()
"""
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            runs = [
                subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
                for _ in range(2)
            ]
        self.assertEqual(["cache_hits" in run for run in runs], [False, True])

    def test_an_activation_that_is_itself_jitted_has_a_gradient_on_a_mesh(self):
        mesh = jax.make_mesh((2,), ("t",), devices=jax.devices("cpu")[:2])
        x, w = np.ones((4, 8), "f4"), np.ones((8, 8), "f4") / 8
        gradient = jax.jit(jax.grad(lambda w: jtile.matmul(x, w, activation=jax.nn.silu).sum()))
        with jax.set_mesh(mesh):
            sharded = gradient(jax.device_put(w, jax.P(None, "t")))
        np.testing.assert_allclose(sharded, jax.grad(lambda w: jax.nn.silu(x @ w).sum())(w), 1e-3)

    def sharded(self, kind, function, arrays, specs):
        """Checks `function` against one device's result, and gives its collectives."""
        mesh = mesh_of(KINDS[kind])
        args = [
            jax.device_put(x, x.shardings(s) if isinstance(x, jtile.QuantizedArray) else s)
            for x, s in zip(arrays, (NamedSharding(mesh, spec) for spec in specs), strict=True)
        ]
        with jtile.use_backend("interpret"):
            expected = jax.jit(function)(*jax.device_put(arrays, jax.devices("cpu")[0]))
            with jax.set_mesh(mesh):
                program = jax.jit(function).lower(*args).compile()
                actual = program(*args)
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), actual, expected
        )
        return set(collectives(program))

    @harness.combinations(kind=list(KINDS), kv_heads=(2, 1))
    def test_attention_splits_batches_and_heads_with_no_collective(self, kind, kv_heads):
        q, kv = (harness.normal((2, 8, heads, 16)) for heads in (4, kv_heads))

        def attend(q, kv, lengths):
            options = dict(key_value_seq_lengths=lengths, is_causal=True)
            out, pull = jax.vjp(
                lambda q, kv: jtile.dot_product_attention(q, kv, kv, **options), q, kv
            )
            return out, pull(out)

        specs = P("d", None, "t"), P("d", None, "t" if kv_heads > 1 else None), P("d")
        found = self.sharded(kind, attend, (q, kv, np.int32([8, 5])), specs)
        self.assertEqual(found, {"all-reduce"} if kv_heads == 1 else set())  # For the one key head.

    @parameterized.parameters(list(KINDS))
    def test_paged_attention_splits_batches_and_heads_with_no_collective(self, kind):
        pool = harness.normal((2, 3, 16, 16))
        arrays = (
            harness.normal((2, 4, 16)),
            pool,
            pool,
            np.int32([[2, 0], [1, 9]]),
            np.int32([20, 5]),
        )
        specs = P("d", "t"), P("t"), P("t"), P("d"), P("d")
        self.assertEmpty(self.sharded(kind, jtile.paged_attention, arrays, specs))

    @parameterized.parameters(list(KINDS))
    def test_ragged_rows_are_split_with_no_collective(self, kind):
        arrays = X[0], np.stack([W, -W, 2 * W]), np.int32([3, 9, 2])
        specs = P("d"), P(None, None, "t"), P()
        self.assertEmpty(self.sharded(kind, jtile.ragged_dot, arrays, specs))

    @parameterized.product(kind=list(KINDS), case=(("int4", 256), ("int4", 384), ("int8", 256)))
    def test_quantised_weights_are_split_by_whole_blocks(self, kind, case):
        x, w = integers((4, case[1]), jnp.float32), integers((case[1], 8), jnp.float32)
        arrays = x, jtile.quantize(w, case[0], block=128)
        found = self.sharded(kind, jtile.matmul, arrays, (P(None, "d"), P("d", "t")))
        self.assertEqual(found, {"all-reduce"} if case[1] == 256 else {"all-gather"})


if __name__ == "__main__":
    absltest.main()
