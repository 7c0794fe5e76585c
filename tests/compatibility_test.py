"""What has been released stays: public names, parameters' paths, and tuned plans.

The files in `data` only ever gain lines, and a signature only ever gains optional arguments.
"""

import ast
import collections
import contextlib
import dataclasses
import functools
import inspect
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import jtile
import jtile.nn
from tests.data import make_layers
from tests.harness import explained

DATA = pathlib.Path(__file__).with_name("data")
MADE_BY_JTILE = {"Accumulator", "Kernel", "Levels", "QuantizedArray", "Reducer", "Table", "Tile"}


def described(name, thing):
    thing = getattr(thing, "__func__", thing)
    if not inspect.isfunction(thing):
        return name

    def parameter(each):
        is_code = callable(each.default) and each.default is not each.empty
        return each.replace(annotation=each.empty, default=... if is_code else each.default)

    parameters = inspect.signature(thing).parameters.values()
    return f"{name}{inspect.Signature(list(map(parameter, parameters)))}"


def public_names():
    for module in (jtile, jtile.nn):
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            yield described(path, thing)
            if inspect.isclass(thing):
                fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
                special = ["__call__", *["__init__"] * (name not in MADE_BY_JTILE)]
                own = [c for c in thing.__mro__ if c is thing or c.__name__ in ("Window", "Mixer")]
                members = collections.ChainMap(*map(vars, own))
                for member in sorted({*members, *(field.name for field in fields)}):
                    if not member.startswith("_") or member in special:
                        yield described(f"{path}.{member}", members.get(member))


def parameters():
    layers = jtile.nn.MLP, jtile.nn.GatedMLP, functools.partial(jtile.nn.MoE, num_experts=3)
    layers = [functools.partial(layer, 4, 8) for layer in layers]
    layers += [
        functools.partial(x, 4, num_heads=2) for x in (jtile.nn.GatedDeltaNet, jtile.nn.Mamba2)
    ]
    for layer in layers:
        made = nnx.eval_shape(lambda layer=layer: layer(rngs=nnx.Rngs(0)))
        for path, x in nnx.to_flat_state(nnx.state(made)):
            yield f"{type(made).__name__}.{'.'.join(path)} {list(x.shape)}"


def tuned_calls(x, w, sizes):
    fp8 = functools.partial(jtile.quantize, format="fp8_e4m3", block=128)
    image, taps = x.reshape(2, 16, 16, 256), w[:, :, :64].reshape(2, 1, 256, 64)
    return (
        jtile.matmul(x, w[0]),
        jtile.matmul(x, w[0], bias=x[0], activation=jax.nn.gelu),
        jtile.gated_matmul(x, *w, activation=jax.nn.silu),
        jtile.matmul(x, jtile.quantize(w[0], "int4", block=128)),
        jtile.matmul(fp8(x, axis=-1), fp8(w[0])),
        jtile.matmul(x, w[0], semiring=jtile.MIN_PLUS),
        jtile.ragged_dot(x, w, sizes),
        jtile.conv_general_dilated(
            image, taps, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        ),
    )


SHAPES = (
    jax.ShapeDtypeStruct((512, 256), jnp.bfloat16),
    jax.ShapeDtypeStruct((2, 256, 256), jnp.bfloat16),
    jax.ShapeDtypeStruct((2,), jnp.int32),
)


def arguments(line):
    """From a line of `public_names`: a name, and the names of positional and keyword arguments."""
    name, _, rest = line.partition("(")
    given = ast.parse(f"def f({re.sub('<.*?>', '0', rest) or ')'}: ...").body[0].args
    return name, *([x.arg for x in xs] for xs in (given.posonlyargs + given.args, given.kwonlyargs))


PROGRAMS = dict(
    re.findall(r"## (\S+)\s+```python\n(.*?)```", (DATA / "programs_7d3c586.md").read_text(), re.S)
)


class ReleaseTest(parameterized.TestCase):
    @parameterized.parameters(list(PROGRAMS))
    def test_its_documented_programs_run(self, page):
        names = {}
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exec(PROGRAMS[page], names)
        self.assertIs(names["jtile"], jtile)

    def test_its_calls_take_the_same_arguments(self):
        now = {name: rest for name, *rest in map(arguments, public_names())}
        for line in (DATA / "api_7d3c586.txt").read_text().splitlines():
            name, positional, keywords = arguments(line)
            self.assertEqual(now[name][0][: len(positional)], positional, name)
            self.assertContainsSubset(keywords, now[name][0] + now[name][1], name)

    def test_layers_give_the_same_outputs_from_the_parameters_that_it_stored(self):
        stored, model = dict(np.load(make_layers.FILE)), make_layers.model(seed=1)
        expected, (own, tree) = stored.pop("output"), make_layers.leaves(model)
        self.assertCountEqual(own, stored)
        nnx.update(model, tree.unflatten(jnp.asarray(stored[path]) for path in own))
        with jax.default_matmul_precision("highest"):
            np.testing.assert_allclose(model(make_layers.X), expected, rtol=1e-3, atol=1e-7)


class CompatibilityTest(absltest.TestCase):
    def test_the_public_names_are_those_on_record(self):
        self.assertEqual(list(public_names()), (DATA / "api.txt").read_text().splitlines())

    def test_layers_keep_their_parameters_paths_and_shapes(self):
        self.assertEqual(list(parameters()), (DATA / "layers_v1.txt").read_text().splitlines())

    def test_every_plan_in_a_tuning_file_of_version_1_is_used(self):
        h100 = mock.patch.object(jtile._backends, "gpu", lambda _: jtile._backends.Device())
        file = mock.patch.dict(os.environ, JTILE_TUNING_FILE=str(DATA / "tuning_v1.json"))
        with h100, file, jtile.use_backend("hopper"):
            self.assertEqual(explained(tuned_calls, *SHAPES).count("snake of 77"), 8)


if __name__ == "__main__":
    absltest.main()
