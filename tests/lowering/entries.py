"""What the table is made of: entries, the calls that they build, and their arguments."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jtile
from tests.lowering.pairs import all_pairs

CONFIGS = {
    "default": contextlib.nullcontext,
    "no_rank_promotion": lambda: jax.numpy_rank_promotion("raise"),
    "strict_dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "x64": lambda: jax.enable_x64(True),
}
DTYPES = {
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f32": jnp.float32,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
    "i8": jnp.int8,
    "u8": jnp.uint8,
    "i32": jnp.int32,
    "bool": jnp.bool_,
}
FLAG = (False, True)


class Call:
    """An operation's arguments. Each `ShapeDtypeStruct` is traced, and all else is static."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs


@dataclasses.dataclass(frozen=True)
class Entry:
    """One operation's options, and how to make a call of them.

    Attributes:
        operation: The public function.
        build: Makes a `Call` of one value of each option.
        options: The options whose every pair of values must meet.
        each: The options whose every value must appear, such as the ways to broadcast.
        rules: What a case must satisfy. Their parameters are named after options, or `config`.
        then: Takes the result into a kernel, for an operation that has none of its own.
    """

    operation: Callable
    build: Callable
    options: dict
    each: dict
    rules: tuple
    then: Callable

    @functools.cached_property
    def rows(self):
        return all_pairs({"config": tuple(CONFIGS), **self.options}, self.rules, self.each)

    def call(self, row):
        return self.build(**{name: value for name, value in row.items() if name != "config"})


class Each(tuple):
    """The values of an option that must all appear, but need not meet every other option's."""


def entry(operation, *rules, then=lambda result: result):
    """Makes an `Entry` of a function whose defaults list the values of each of its options."""

    def decorate(build):
        values = {name: p.default for name, p in inspect.signature(build).parameters.items()}
        each = {name: own for name, own in values.items() if isinstance(own, Each)}
        options = {name: own for name, own in values.items() if name not in each}
        return Entry(operation, build, options, each, rules, then)

    return decorate


def array(shape, dtype):
    """An argument to be traced, or None if it has no shape or no dtype."""
    return None if shape is None or dtype is None else jax.ShapeDtypeStruct(shape, DTYPES[dtype])


def quantized(shape, format, dtype="bf16", **options):
    quantize = functools.partial(jtile.quantize, format=format, **options)
    return jax.eval_shape(quantize, array(shape, dtype))


def broadcasts(shape, ranks=None):
    """Every shape that broadcasts to `shape`, of the given ranks or else of any."""
    return tuple(
        each
        for rank in ranks or range(len(shape) + 1)
        for each in itertools.product(*((size, 1) for size in shape[len(shape) - rank :]))
    )


def is_strict(config):
    """Whether JAX refuses to promote, so that operands must have one dtype."""
    return config == "strict_dtypes"
