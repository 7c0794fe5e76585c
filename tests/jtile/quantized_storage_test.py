"""The two stored forms of a quantised array: its own leaves, and `to_state()`."""

import io
import json
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized

from jtile import QuantizedArray, dequantize, matmul, quantize
from jtile._quantized.formats import FORMATS
from tests.harness import assert_equal, normal

# Written by version 1, and never to be written again: a new version adds a file of its own.
GOLDEN = json.loads((pathlib.Path(__file__).parents[1] / "data/quantized_v1.json").read_text())
X = normal((40, 3), jnp.bfloat16)


def arrays(stored):
    return {
        name: np.frombuffer(bytes.fromhex(data), jnp.dtype(dtype)).reshape(shape)
        for name, (dtype, shape, data) in stored.items()
    }


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert ours.dtype == theirs.dtype
        assert_equal(ours, theirs)


class OrbaxTest(parameterized.TestCase):
    def round_trip(self, tree, like=None):
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{folder}/saved", tree)
            checkpointer.wait_until_finished()
            return checkpointer.restore(f"{folder}/saved", like)

    def every_format(self):
        each = {format: quantize(X, format) for format in FORMATS}
        return each | {"zeros": quantize(X, "int4", block=16, zero_point=True)}

    def test_the_pytree_comes_back_into_its_type(self):
        saved = self.every_format()
        assert_same(self.round_trip(saved, jax.eval_shape(self.every_format)), saved)

    def test_a_state_comes_back_with_no_type_given(self):
        saved = self.every_format()
        states = self.round_trip({name: q.to_state() for name, q in saved.items()})
        assert_same({name: QuantizedArray.from_state(x) for name, x in states.items()}, saved)

    @parameterized.parameters(
        ({}, {"format": "nf4"}),
        ({"block": 32}, {"block": 20}),
        ({"zero_point": True}, {}),
        ({}, {"zero_point": True}),
    )
    def test_the_pytree_does_not_open_as_another_kind(self, saved, wanted):
        saved, wanted = ({"w": quantize(X, **{"format": "int4"} | x)} for x in (saved, wanted))
        with self.assertRaisesRegex(ValueError, "codes_v1_int4"):
            self.round_trip(saved, wanted)


class VersionTest(parameterized.TestCase):
    @parameterized.parameters(*GOLDEN)
    def test_both_forms_of_version_1_open(self, case):
        golden = GOLDEN[case]
        (expected,) = arrays(golden["dequantized"]).values()
        assert_equal(dequantize(QuantizedArray.from_state(arrays(golden["state"]))), expected)
        like, leaves = (
            jax.eval_shape(lambda: quantize(expected, **golden["keywords"])),
            arrays(golden["leaves"]),
        )
        q = jax.tree.map_with_path(lambda path, _: leaves.pop(path[0].key), like)
        self.assertEmpty(leaves)
        assert_equal(dequantize(q), expected)

    def test_a_states_codes_are_row_major_with_the_first_in_the_low_bits(self):
        state = QuantizedArray.from_values(
            np.array([[-8, 7, 1], [0, -1, 2]]), 1.0, "int4"
        ).to_state()
        assert_equal(state["codes"], [[0xF0, 0x09], [0x78, 0x0A]])

    @parameterized.parameters("int4", "nvfp4", "mxfp8")
    def test_a_state_passes_through_a_numpy_file(self, format):
        q, file = quantize(X, format, zero_point=format == "int4"), io.BytesIO()
        np.savez(file, **q.to_state())
        file.seek(0)
        assert_same(QuantizedArray.from_state(np.load(file)), q)

    def test_the_accessors_give_what_from_values_takes(self):
        q = quantize(X, "int4", block=16, zero_point=True)
        parts = dict(block=q.block, zero_points=q.zero_points, dtype=q.dtype)
        assert_equal(
            dequantize(QuantizedArray.from_values(q.values, q.scales, q.format, **parts)),
            dequantize(q),
        )

    @parameterized.parameters("int4", "mxfp8")
    def test_leaves_that_were_cast_are_refused(self, format):
        q = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), quantize(X, format))
        for use in (
            dequantize,
            QuantizedArray.to_state,
            lambda q: matmul(X.T, q, backend="interpret"),
        ):
            self.assertRaisesRegex(TypeError, "cast to bfloat16", use, q)

    def test_a_later_version_is_refused(self):
        state = quantize(X, "int4").to_state()
        header = json.loads(state["header"].tobytes()) | {"version": 2}
        state["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        self.assertRaisesRegex(ValueError, "version 2.*upgrade", QuantizedArray.from_state, state)

    def test_a_damaged_state_is_refused(self):
        state = quantize(X, "int4", block=16, zero_point=True).to_state()
        for name in ("codes", "scales", "zero_points"):
            without = {key: x for key, x in state.items() if key != name}
            for damaged in (without, state | {name: state[name][1:]}):
                self.assertRaisesRegex(
                    ValueError, "restore all", QuantizedArray.from_state, damaged
                )
        state = quantize(X, "mxfp4").to_state()
        state["scales"] = state["scales"].astype(jnp.float32)
        self.assertRaisesRegex(TypeError, "without a cast", QuantizedArray.from_state, state)
        for damaged in ({}, state | {"header": state["header"][:-3]}):
            self.assertRaisesRegex(ValueError, "not a result", QuantizedArray.from_state, damaged)


if __name__ == "__main__":
    absltest.main()
