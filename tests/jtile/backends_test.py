"""Choosing a backend, and `explain`."""

import functools
import pathlib
import tempfile

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jtile
from tests import harness, kernels
from tests.harness import explained

X = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
hopper = functools.partial(jtile.matmul, backend="hopper")


def on_gpu(kind, sms):
    device = jax.sharding.AbstractDevice(kind, sms, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


class BackendsTest(parameterized.TestCase):
    def test_the_default_is_hopper_on_a_hopper_gpu_and_xla_elsewhere(self):
        self.assertIn(
            "backend: hopper" if harness.ON_HOPPER else "backend: xla",
            explained(jtile.matmul, X, X),
        )
        with on_gpu("NVIDIA H100 PCIe", 114):
            self.assertRegex(explained(jtile.matmul, X, X), r"(?s)backend: hopper.* on 114 SMs")
        with on_gpu("NVIDIA A100", 108):
            self.assertIn(
                "xla (the NVIDIA A100 is not a Hopper GPU)", explained(jtile.matmul, X, X)
            )
            with self.assertRaisesRegex(ValueError, "needs a Hopper GPU"):
                jax.eval_shape(hopper, X, X)

    @parameterized.parameters(
        *((kind, "hopper") for kind in ("H100XM-80C", "H200X-141C", "GH200 480GB", "H20", "H800")),
        *((kind, "xla") for kind in ("A100X-40C", "GB200", "H1000", "RTX A2000")),
    )
    def test_a_hopper_gpu_is_known_by_any_of_its_names(self, kind, backend):
        with on_gpu(f"NVIDIA {kind}", 132):
            self.assertIn(f"backend: {backend}", explained(jtile.matmul, X, X))

    def test_use_backend_is_part_of_jits_cache_key(self):
        model = jax.jit(lambda x: jtile.matmul(x, x))
        for name in ("interpret", "xla", "interpret"):
            with jtile.use_backend(name):
                self.assertIn(f"backend: {name} (named", explained(model, X))

    def test_a_calls_own_backend_beats_the_one_in_force(self):
        with jtile.use_backend("xla"):
            self.assertIn("backend: hopper", explained(hopper, X, X))

    @parameterized.parameters(jnp.complex64, jnp.float64, jnp.bool)
    def test_a_dtype_that_no_kernel_serves_goes_to_xla_unless_a_backend_is_named(self, dtype):
        with jax.enable_x64(True):
            x = jnp.eye(3, dtype=dtype)
            self.assertIn(f"xla (no kernel serves {x.dtype})", explained(jtile.matmul, x, x))
            self.assertTrue(jnp.array_equal(jtile.matmul(x, x), x))
            with self.assertRaisesRegex(
                NotImplementedError, "matmul: backend='interpret' was named, but"
            ):
                jtile.matmul(x, x, backend="interpret")

    def test_a_named_backend_never_falls_back(self):
        with self.assertRaisesRegex(ValueError, "backend='tpu' runs on tpu alone"):
            jtile.matmul(jnp.eye(3), jnp.eye(3), backend="tpu")
        with self.assertRaisesRegex(ValueError, "a kernel has no xla backend"):
            kernels.gemm(jnp.eye(3), jnp.eye(3), backend="xla")
        with jtile.use_backend("xla"):
            harness.assert_equal(kernels.gemm(jnp.eye(8), jnp.eye(8)), jnp.eye(8))

    def test_an_unknown_backend_is_refused(self):
        with self.assertRaisesRegex(ValueError, "matmul: unknown backend 'cuda'"):
            jtile.matmul(jnp.eye(3), jnp.eye(3), backend="cuda")
        with self.assertRaisesRegex(ValueError, "use_backend: unknown"), jtile.use_backend("gpu"):
            pass

    def test_explain_gives_levels_memory_waves_and_copies(self):
        plan, odd = jtile.MatmulPlan(split_k=2), jax.ShapeDtypeStruct((1024, 1001), X.dtype)
        text = explained(functools.partial(hopper, plan=plan), X, odd)
        for expected in (
            "warpgroups",
            "shared memory: ",
            "waves: ",
            "partial across blocks",
            "b is padded",
            "workspace",
        ):
            self.assertIn(expected, text)

    @parameterized.product(transpose_a=[False, True], transpose_b=[False, True])
    def test_ragged_edges_and_16_bit_transposes_cost_no_copy(self, transpose_a, transpose_b):
        x = jax.ShapeDtypeStruct((1000, 1000), jnp.bfloat16)
        call = functools.partial(hopper, transpose_a=transpose_a, transpose_b=transpose_b)
        self.assertIn("copies: none", explained(call, x, x))

    @parameterized.parameters(
        (jtile.softmax, lambda n: [(n,)]),
        (functools.partial(jtile.reduce, monoid=jtile.SUM), lambda n: [(n,)]),
        (jtile.matmul, lambda n: [(n, 8), (8, 8)]),
        (jtile.matmul, lambda n: [(8, n), (n, 8)]),
    )
    def test_the_longest_axis_has_a_kernel_and_a_longer_one_is_left_to_xla(self, function, shapes):
        longest, longer = (
            [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes(2**31 - 2**26 + more)]
            for more in (0, 1)
        )
        with jtile.use_backend("hopper"):
            self.assertIn("waves", explained(function, *longest))
        self.assertIn("xla (no kernel serves an axis longer", explained(function, *longer))

    def test_explain_draws_a_panel_for_each_level_that_cuts(self):
        x, plan = (
            jax.ShapeDtypeStruct((512, 512), jnp.bfloat16),
            jtile.MatmulPlan(cluster=(2, 1, 1)),
        )
        product = functools.partial(jtile.matmul, plan=plan, backend="hopper")
        with tempfile.TemporaryDirectory() as folder:
            file = pathlib.Path(folder, "levels.svg")
            explained(product, x, x, picture=file)
            for label in ("n: 2 tiles, 256 apart", "m: 2 tiles, 128 apart", "k: 8 tiles, 64 apart"):
                self.assertIn(label, file.read_text())
            with self.assertRaisesRegex(ValueError, "no picture to draw"):
                explained(jnp.matmul, x, x, picture=file)

    def test_explain_leaves_a_function_the_keywords_that_it_names(self):
        def model(x, in_detail=False, assembly=None):
            return jtile.matmul(x, x) if in_detail and assembly == "own" else x

        x = jax.ShapeDtypeStruct((128, 128), jnp.bfloat16)
        self.assertIn("matmul", harness.explained(model, x, in_detail=True, assembly="own"))

    def test_explain_reports_the_transposed_copy_that_int8_needs(self):
        x = jax.ShapeDtypeStruct((1024, 1024), jnp.int8)
        self.assertIn("b is transposed so that k is contiguous", explained(hopper, x, x))


if __name__ == "__main__":
    absltest.main()
