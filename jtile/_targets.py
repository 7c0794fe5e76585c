"""Targets: what an operation hands its kernels to."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtile import _tuning_file
from jtile._backends import Backend
from pallas_kernels.space.device import Device
from pallas_kernels.targets import ir
from pallas_kernels.targets.grid import launch as grid
from pallas_kernels.targets.hopper import launch as hopper
from pallas_kernels.targets.hopper.layout import Layout
from pallas_kernels.tile import Kernel


@dataclasses.dataclass(frozen=True)
class Target:
    """Runs kernels on a backend other than xla.

    `interpreter` holds the parameters of Pallas's checking interpreter for the backend, for tests.
    """

    backend: Backend
    device: Device
    interpreter: Any = None

    def launch(
        self, kernel: Kernel, inputs: Sequence[jax.Array], **outputs: Any
    ) -> list[jax.Array]:
        """Runs a kernel. `outputs` are as `Kernel.bind` takes them."""
        program = kernel.trace(kernel.bind(inputs, outputs))
        given = [outputs[out.name] for out in program.outputs if out.is_initialised]
        with jax.enable_x64(False):
            return self._run(program, [*inputs, *given])

    def _run(self, program: ir.Program, arrays: list[jax.Array]) -> list[jax.Array]:
        if self.backend == "hopper":
            return hopper.launch(Layout(program, self.device), arrays, self.interpreter)
        if self.backend == "tpu":
            grid.check_for_tpu(program)
        return grid.launch(program, arrays, self.interpreter or self.backend == "interpret")

    def choose[P](self, problem: Hashable, candidates: Callable[..., Sequence[P]]) -> P:
        """The plan for a problem: the one that was tuned for it, or else the first candidate."""
        plans = candidates(problem, self.backend, self.device)
        return _tuning_file.lookup(self.key, str(problem), type(plans[0])) or plans[0]

    @property
    def key(self) -> str:
        """What tuned plans are filed under."""
        is_gpu = self.backend == "hopper"
        return f"{self.device.kind}, {self.device.sms} SMs" if is_gpu else self.backend

    def note(self, copy: str) -> None:
        """Declares a copy that an operation makes of an operand, for `explain`."""


@dataclasses.dataclass(frozen=True)
class Rehearsal(Target):
    """Plans and checks each kernel and emits none. It keeps what `explain` prints."""

    programs: list[ir.Program] = dataclasses.field(default_factory=list)
    choices: dict[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    copies: list[str] = dataclasses.field(default_factory=list)

    def _run(self, program: ir.Program, arrays: list[jax.Array]) -> list[jax.Array]:
        if self.backend == "hopper":
            self.copies.extend(Layout(program, self.device).copies)
        elif self.backend == "tpu":
            grid.check_for_tpu(program)
        self.programs.append(program)
        return [jnp.zeros(out.shape, out.dtype) for out in program.outputs]

    def choose[P](self, problem: Hashable, candidates: Callable[..., Sequence[P]]) -> P:
        self.choices[str(problem)] = candidates(problem, self.backend, self.device)
        return super().choose(problem, candidates)

    def note(self, copy: str) -> None:
        self.copies.append(copy)
