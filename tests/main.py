"""Runs one test module under absltest, for Bazel. `tests` sets JAX up before that imports it."""

import sys

from absl.testing import absltest

if __name__ == "__main__":
    del sys.path[0]  # This folder has a `jtile` of its own.
    absltest.main(module=__import__(sys.argv.pop(1), fromlist=["_"]))
