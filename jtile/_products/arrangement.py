"""Lays any contraction over the GEMM's axes by reshapes alone, so that nothing is copied."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jtile._operands import for_kernel, is_quantized
from jtile._operations import Labels, join_neighbours
from jtile._products.plans import K, M, N
from pallas_kernels.space import codes
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.groups import Groups

type Axes = tuple[Axis, ...]

G = Axis("g")


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The kernel's axes for each array of a contraction.

    Attributes:
        axes: For each array, in the order given; reshaping it to their sizes moves no element.
        sizes: The size of every axis.
        batches: The output's axes other than M and N.
        contracted: The contracted axes other than K.
        dims: For each axis of each array, those of the array as given that it joins.
        groups: The ragged axis, if there is one.
    """

    axes: tuple[Axes, ...]
    sizes: Space
    batches: Axes
    contracted: Axes
    dims: tuple[Sequence[Sequence[int]], ...]
    groups: Groups | None

    def lay(self, number: int, x: Any) -> Any:
        """An array, or the type of one, as the kernel takes it."""
        if is_quantized(x):
            return for_kernel(x).regrouped(self.dims[number])
        return codes.reshaped(x, self.sizes.only(self.axes[number]).shape)


def arrange(
    arrays: Sequence[Labels],
    sizes: Mapping[int, int],
    apart: Collection[int] = (),
    ragged: tuple[int, int] | None = None,
) -> Arrangement:
    """Arranges `arrays`: the two operands, the output, and any that broadcast to the output.

    Labels that are `apart` keep an axis each. `ragged` labels a ragged axis and its groups.
    """
    apart = {*apart, *(ragged or ())}
    kept = [[label for label in labels if sizes[label] > 1 or label in apart] for labels in arrays]
    grouped = join_neighbours(kept, apart)
    rows, by = [(label,) for label in ragged] if ragged else (None, None)
    size = {
        group: math.prod(sizes[label] for label in group) for groups in grouped for group in groups
    }
    a, b, out = ([group for group in groups if group != by] for groups in grouped[:3])

    def tiled(candidates: list[Labels], *preferred: list[Labels]) -> Labels | None:
        """TMA needs each operand's contiguous axis in its tile. Otherwise the largest is best."""
        if rows in candidates:
            return rows
        last = (groups[-1] for groups in preferred if groups and groups[-1] in candidates)
        return next(last, max(candidates, key=size.__getitem__, default=None))

    of_a = tiled([group for group in a if group not in b], a, out)
    of_b = tiled([group for group in b if group not in a], b, out)
    depth = tiled([group for group in a if group not in out], a, b)
    # N is whichever lies last in the output, as the columns of registers do.
    a_has_n = of_a is not None and (of_b is None or out.index(of_a) > out.index(of_b))
    a_axis, b_axis = (N, M) if a_has_n else (M, N)
    names = {
        group: Axis(f"b{n}") for n, group in enumerate(g for g in out if g not in (of_a, of_b))
    }
    names |= {by: G} if by else {}
    batches = tuple(names.values())
    names |= {
        group: Axis(f"k{n}") for n, group in enumerate(g for g in a if g not in out and g != depth)
    }
    contracted = tuple(names.values())[len(batches) :]
    names |= {group: axis for group, axis in ((of_a, a_axis), (of_b, b_axis), (depth, K)) if group}
    needed = [(a_axis, K), (b_axis, K), (M, N), *[()] * (len(arrays) - 3)]
    axes = [
        (
            *(axis for axis in required if axis not in names.values()),
            *map(names.__getitem__, groups),
        )
        for required, groups in zip(needed, grouped, strict=True)
    ]
    extents = dict.fromkeys((*batches, M, N, *contracted, K), 1) | {
        names[g]: n for g, n in size.items()
    }
    dims = tuple(
        [[]] * (len(own) - len(groups)) + [[labels.index(x) for x in group] for group in groups]
        for own, groups, labels in zip(axes, grouped, arrays, strict=True)
    )
    groups = Groups(names[rows], G) if rows else None
    return Arrangement(tuple(axes), Space(extents), batches, contracted, dims, groups)
