"""The bits that we set in TMA descriptors are the ones that the driver sets."""

import ctypes

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

from pallas_kernels.targets.hopper.ptx import descriptors
from tests import harness

FLOAT32, TFLOAT32 = 7, 11  # CUtensorMapDataType.
NO_PROMOTION, PROMOTE_128 = 0, 2  # CUtensorMapL2promotion.


def encode(array, dtype, promotion):
    space = np.zeros(256, np.uint8)
    descriptor = space[-space.ctypes.data % 128 :][:128]
    pointers = map(ctypes.c_void_p, (descriptor.ctypes.data, array.unsafe_buffer_pointer()))
    sizes, strides = (ctypes.c_uint64 * 2)(64, 64), (ctypes.c_uint64 * 1)(256)
    box, steps = (ctypes.c_uint32 * 2)(32, 32), (ctypes.c_uint32 * 2)(1, 1)
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuCtxSetCurrent(primary_context(driver)) == 0
    arguments = (
        next(pointers),
        dtype,
        2,
        next(pointers),
        sizes,
        strides,
        box,
        steps,
        0,
        3,
        promotion,
        0,
    )
    assert driver.cuTensorMapEncodeTiled(*arguments) == 0
    return descriptor


def primary_context(driver):
    context = ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    return context


@harness.needs_hopper
class DescriptorsTest(absltest.TestCase):
    def test_each_option_is_one_bit_of_the_drivers_descriptor(self):
        array = jnp.zeros((64, 64)).block_until_ready()
        for bit, options in (
            (descriptors.ROUND_TO_TF32, (TFLOAT32, NO_PROMOTION)),
            (descriptors.FETCH_LINES, (FLOAT32, PROMOTE_128)),
        ):
            ours = encode(array, FLOAT32, NO_PROMOTION)
            ours[descriptors.OPTIONS_BYTE] |= bit
            np.testing.assert_array_equal(ours, encode(array, *options))


if __name__ == "__main__":
    absltest.main()
