"""Which slices XLA may pass to a kernel in place, in whole programs compiled for an H100."""

import functools
import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax

import jtile
from examples import adamw
from pallas_kernels.targets.hopper import offline
from tests import harness, kernels

product = functools.partial(kernels.gemm, backend="hopper")
stream_k = functools.partial(
    kernels.gemm.with_levels(
        jtile.Levels.leaf({kernels.M: 64, kernels.N: 64, kernels.K: 32})
        .walk_every(kernels.K)
        .blocks(kernels.M, kernels.N, shared_by=3)
    ),
    backend="hopper",
)


def rows(x, first):
    return lax.dynamic_slice_in_dim(x, first, 128)


def sliding(stride, x, w, y):
    def step(turn, y):
        return lax.dynamic_update_slice_in_dim(y, product(rows(x, stride * turn), w), 128 * turn, 0)

    return lax.fori_loop(0, 3, step, y)


def layers(kernel, x, w, y):
    return lax.scan(lambda _, w: (None, kernel(x[:128], w)), None, y.reshape(-1, 64, 64))[1]


# Each takes x and y of [512, 64], whose rows are 128 bytes, and w of [64, 64]. y is donated.
IN_PLACE = {
    "an aligned slice": lambda x, w, y: product(x[2:130], w),
    "an aligned update": lambda x, w, y: y.at[2:130].set(product(x[:128], w)),
    "an aligned stride": functools.partial(sliding, 2),
    "stacked weights": functools.partial(layers, product),
    "stacked weights, with counters": functools.partial(layers, stream_k),
}
COPIED = {
    "an odd row": lambda x, w, y: product(x[1:129], w),
    "an odd element": lambda x, w, y: product(x.ravel()[3 : 3 + 128 * 64].reshape(128, 64), w),
    "an odd update": lambda x, w, y: y.at[1:129].set(product(x[:128], w)),
    "an odd stride": functools.partial(sliding, 3),
    "an update of what is read": lambda x, w, y: y.at[2:130].set(product(y[:128], w)),
    "an output that starts from a slice": lambda x, w, y: product(w, w, out=x[128:192]),
    "such an output, as an update": lambda x, w, y: y.at[:64].set(product(w, w, out=-w)),
}


def compiled(function):
    sharding = jax.sharding.make_single_device_sharding(offline._compile_only_device())
    x, w = (jax.ShapeDtypeStruct((n, 64), jnp.bfloat16, sharding=sharding) for n in (512, 64))
    with harness.one_device():
        return jax.jit(function, donate_argnums=2).lower(x, w, x).compile().as_text()


def fusions(text):
    return len(re.findall(r"kind=kCustom, calls=%dynamic-slice-fusion", text))


@harness.needs_compiler
class SlicesTest(parameterized.TestCase):
    @parameterized.parameters(list(IN_PLACE))
    def test_a_slice_that_a_kernel_can_use_is_not_copied(self, name):
        text = compiled(IN_PLACE[name])
        self.assertEqual(fusions(text), 1)
        self.assertNotIn("to_apply=%dynamic-slice-fusion", text)

    @parameterized.parameters(list(COPIED))
    def test_any_other_slice_is_copied(self, name):
        self.assertEqual(fusions(compiled(COPIED[name])), 0)

    @parameterized.parameters(0, 1)
    def test_outputs_that_start_from_one_array_get_a_buffer_each(self, first):
        def step(x, w, y):
            zeros = jnp.zeros((128, 64))
            return adamw.update([zeros] * 3, x[first : first + 128], 0.1, 1.0)

        (operands,) = re.findall(r"custom-call\((.*?)\), custom_call_target", compiled(step))
        names = re.findall(r"%[\w.-]+", operands)
        self.assertCountEqual(names, set(names))

    def test_the_rest_of_the_program_stays_as_it_is(self):
        def both(x, w, y):
            return product(x[1:129], w), product(x[2:130], w), x * 0.375, -y

        text = compiled(both)
        self.assertEqual(fusions(text), 1)
        self.assertRegex(text, r"input_output_alias=\{ \{[23]\}: \(2, ")
        self.assertIn("constant(0.375)", text)

    def test_an_exported_program_is_safe_in_a_process_that_lacks_the_pass(self):
        types = (jax.ShapeDtypeStruct((n, 64), jnp.bfloat16) for n in (512, 64, 512))
        with harness.one_device():
            exported = jax.export.export(
                jax.jit(IN_PLACE["an aligned update"]),
                platforms=["cuda"],
                disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")],
            )(*types)
        self.assertNotIn("dynamic-slice-fusion", compiled(exported.call))


if __name__ == "__main__":
    absltest.main()
