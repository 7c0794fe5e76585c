"""Tuning for users' own kernels: the choice among the levels that an author has listed."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jtile import _tuning_file
from jtile._targets import Target
from pallas_kernels.space.levels import Levels
from pallas_kernels.tile import Kernel


@dataclasses.dataclass(frozen=True)
class Choice:
    """One of the listed levels as the tuning file has it: by its text, so the list may change."""

    levels: str

    @classmethod
    def of(cls, levels: Levels) -> Choice:
        rows = str(levels).splitlines()[:1:-1]
        return cls("; ".join(re.sub(r" {2,}", " ", row).strip() for row in rows))

    @property
    def _kind(self) -> str:
        return self.levels

    def _check(self, _: str) -> None:
        if not isinstance(self.levels, str):
            raise TypeError("its levels are not text")

    def __str__(self) -> str:
        return self.levels


def chosen(
    target: Target,
    kernel: Kernel,
    others: Sequence[Levels],
    inputs: Sequence[Any],
    outputs: Mapping[str, Any],
) -> Kernel:
    """The kernel under the levels that were tuned for these operands, or else under its own."""
    if not others:
        return kernel
    listed = {Choice.of(levels): levels for levels in (*others[::-1], kernel.levels)}
    operands = (f"{x.name} {x.dtype}{list(x.shape)}" for x in kernel.bind(inputs, outputs))
    problem = f"kernel {kernel.name}: {', '.join(operands)}"
    tuned, default = target.choose(problem, lambda *_: list(listed)[::-1])
    if tuned and tuned not in listed:
        _tuning_file.warn_of_entry(problem, "names levels that the kernel does not list")
    return dataclasses.replace(kernel, levels=listed.get(tuned or default, kernel.levels))
