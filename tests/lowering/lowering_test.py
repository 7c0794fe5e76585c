"""Every public operation lowers for Hopper, with its gradient, over all pairs of its options.

The table is in the modules beside this one, a family of operations in each. An entry there is a
function whose defaults list the values of its options, under rules that exclude what the
documentation refuses. Every entry has one more option, JAX's configuration.
"""

import collections
import inspect
import itertools

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jtile
from pallas_kernels.targets.hopper import offline
from tests import harness
from tests.lowering import attention, decoding, losses, products, recurrent, reductions, windows
from tests.lowering.entries import CONFIGS, Entry

TABLE = {
    name: entry
    for module in (products, attention, decoding, losses, recurrent, reductions, windows)
    for name, entry in vars(module).items()
    if isinstance(entry, Entry)
}
NOT_OPERATIONS = {
    *("autotune", "explain", "use_backend"),  # Tools.
    *("accumulator", "axes", "coordinates", "fold", "kernel", "largest"),  # The tile language.
    *("pipelined", "span", "staged"),
}
UNVARIED_ARGUMENTS = {
    "backend",  # Every case is lowered for "hopper" and compared with "xla".
    "group_offset",  # Refused, as in `lax`.
    "out",  # Refused, as in `jnp`.
    "out_sharding",  # Needs a mesh.
    "plan",  # Fits only some dtypes and shapes, so the tests of plans cover it.
}


def label(value):
    if not isinstance(value, tuple):
        return str(value)
    return "[" + ",".join(map(label, value)) + "]"


def cases():
    for name, entry in TABLE.items():
        for row in entry.rows:
            shown = (
                option if value is True else f"{option}={label(value)}"
                for option, value in row.items()
                if value is not None and value is not False
            )
            yield f"{name}({','.join(shown)})", entry, row


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_gradient(entry, call):
    """A function that gives a call's results and each float input's gradient, and its inputs."""
    leaves, tree = jax.tree.flatten((call.args, call.kwargs))
    traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}

    def run(floats, others):
        def forward(floats):
            given = floats | others
            args, kwargs = tree.unflatten(given.get(i, x) for i, x in enumerate(leaves))
            results = jax.tree.leaves(entry.then(entry.operation(*args, **kwargs)))
            return list(filter(is_float, results)), results

        outputs, backward, results = jax.vjp(forward, floats, has_aux=True)
        return results, backward(outputs)

    floats = {i: x for i, x in traced.items() if is_float(x)}
    return run, floats, {i: x for i, x in traced.items() if i not in floats}


def types(tree):
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


class LoweringTest(parameterized.TestCase):
    @parameterized.named_parameters(cases())
    def test_lowers(self, entry, row):
        call = entry.call(row)
        with CONFIGS[row["config"]](), harness.one_device():
            with jtile.use_backend("hopper"):
                lowered = offline.lower_for_sm90(*with_gradient(entry, call))
            with jtile.use_backend("xla"):
                expected = jax.eval_shape(*with_gradient(entry, call))
        self.assertTrue("mosaic_gpu" in lowered.as_text(), "the module holds no Mosaic kernel")
        self.assertEqual(types(lowered.out_info), types(expected))


class TableTest(parameterized.TestCase):
    def test_every_public_operation_is_in_the_table(self):
        public = {name for name in jtile.__all__ if inspect.isroutine(getattr(jtile, name))}
        tabled = {entry.operation.__name__ for entry in TABLE.values()}
        self.assertEqual(public - NOT_OPERATIONS, tabled)

    def test_every_argument_is_given_a_value_that_is_not_its_default(self):
        unvaried = collections.defaultdict(set)
        for entry in TABLE.values():
            unvaried[entry.operation].update(inspect.signature(entry.operation).parameters)
        for entry in TABLE.values():
            signature = inspect.signature(entry.operation)
            for call in map(entry.call, entry.rows):
                for name, value in signature.bind(*call.args, **call.kwargs).arguments.items():
                    if value != signature.parameters[name].default:
                        unvaried[entry.operation].discard(name)
        self.assertEmpty(
            [
                f"{operation.__name__}({name}=)"
                for operation, names in unvaried.items()
                for name in sorted(names - UNVARIED_ARGUMENTS)
            ]
        )

    @parameterized.named_parameters(TABLE.items())
    def test_no_rule_excludes_a_value_altogether(self, entry):
        for name, values in itertools.chain(entry.options.items(), entry.each.items()):
            self.assertEqual({row[name] for row in entry.rows}, set(values), name)
        self.assertEqual({row["config"] for row in entry.rows}, set(CONFIGS))


if __name__ == "__main__":
    absltest.main()
