"""Geometry, with no device: coverage, orders, shares, the table and the refusals."""

import collections
import itertools
import random

from absl.testing import absltest, parameterized

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.axes import Space, axes
from pallas_kernels.space.level import Count, Scope
from pallas_kernels.space.levels import Levels
from pallas_kernels.space.orders import RowMajor, Snake
from pallas_kernels.space.partition import Partition
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.space.shares import share, thread_units

B, M, N, K = axes("b m n k")
LEAF = Levels.leaf({M: 2, N: 2, K: 2})


def over(levels, **sizes):
    return Partition(levels, Space({axis: sizes.get(axis.name, 64) for axis in levels.tile}))


def visits(partition, sms=5):
    """How often each element is visited, by the formulas that kernels run."""
    schedule, seen = Schedule(partition, sms), collections.Counter()
    walked = [digit for walk in partition.walks for digit in walk.digits]
    members = tuple(d for d in partition.digits if d not in (*partition.launch_digits, *walked))

    def walk(position, walks, limits):
        if not walks:
            starts = {axis: partitions.origin(axis, position) for axis in partition.sizes}
            extents = partition.levels.tile
            ranges = [
                range(starts[a], min(starts[a] + extents[a], n)) for a, n in partition.sizes.items()
            ]
            seen.update(itertools.product(*ranges))
            return
        steps = walks[0].steps(position, {})
        for step in range(steps.length)[slice(*limits or (None,))]:
            walk({**position, **steps.position(step)}, walks[1:], None)

    for worker, member in itertools.product(
        range(schedule.workers), range(partitions.count(members))
    ):
        for number in range(schedule.jobs(worker)):
            job = schedule.job(worker, number)
            walk(
                {**schedule.position(job.tile), **partitions.place(members, member)},
                partition.walks,
                job.steps,
            )
    return seen


def random_levels(rng):
    """Levels that use every part, some of which will be refused."""

    def some(candidates):
        return rng.sample(list(candidates), rng.randint(0, len(candidates)))

    def cut(method, most):
        counts = {axis: rng.randint(1, most) for axis in rng.sample([M, N, K], rng.randint(1, 2))}
        walked = [a for a in counts if any(lv.scope is Scope.WALK for lv, _ in levels._cuts_of(a))]
        spread = {} if method == "walk" else {"interleaved": some(walked)}
        return getattr(levels, method)(counts, reverse=some(counts), **spread)

    levels, rest = Levels.leaf({axis: rng.randint(1, 3) for axis in (M, N, K)}), [M, N, K]
    for method, most in [("walk", 2), ("lanes", 3), ("warps", 2), ("warpgroups", 2)]:
        levels = cut(method, most) if rng.random() < 0.3 else levels
    if rng.random() < 0.1:
        levels = levels.lanes({rest.pop(): Count.TURNS})
    if walked := some(rest[1:]):
        levels = levels.walk_every(*walked, reverse=some(walked))
    for method in ("warpgroups", "cluster"):
        levels = cut(method, 2) if rng.random() < 0.3 else levels
    dealt = [axis for axis in rest if axis not in walked]
    if rng.random() < 0.1:
        return levels.warps(*dealt, spanning=4)
    parts = {"order": rng.choice([RowMajor(), Snake(2), Snake(3)]), "batches": some([B])}
    if rng.random() < 0.3:
        return levels.blocks(*dealt, shared_by=rng.randint(1, 9), **parts)
    runs = {axis: rng.randint(1, 4) for axis in some(walked)}
    persistent = rng.choice([False, True, 3])
    return levels.blocks(
        *dealt, runs, interleaved=some(runs), reverse=some(dealt), persistent=persistent, **parts
    )


class CoverageTest(parameterized.TestCase):
    @parameterized.parameters(range(4))
    def test_any_valid_partitioning_covers_each_element_exactly_once(self, seed):
        rng, checked = random.Random(seed), 0
        while checked < 100:
            try:
                levels = random_levels(rng)
            except ValueError:
                continue
            partition = over(levels, b=2, **{name: rng.randint(1, 17) for name in "mnk"})
            every = itertools.product(*map(range, partition.sizes.shape))
            self.assertEqual(
                visits(partition), collections.Counter(every), f"{partition.sizes}\n{levels}"
            )
            checked += 1

    def test_a_bounded_walk_takes_just_the_steps_that_touch_the_bounds(self):
        partition = over(Levels.leaf({K: 4}).walk_every(K).blocks({K: 2}, interleaved=K), k=38)
        (walk,), (digit,) = partition.walks, partition.launch_digits
        for start, stop, run in itertools.product(range(39), range(39), range(2)):
            steps = walk.steps({digit: run}, {K: (start, stop)})
            taken = [
                partitions.origin(K, {digit: run, **steps.position(i)}) for i in range(steps.length)
            ]
            self.assertEqual(
                taken, [at for at in range(4 * run, 38, 8) if max(at, start) < min(at + 4, stop)]
            )

    def test_a_snake_goes_down_one_band_and_up_the_next(self):
        order = [Snake(2)._unravel(index, (2, 3)) for index in range(6)]
        self.assertEqual(order, [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (0, 2)])

    def test_a_reversed_axis_goes_out_last_tile_first(self):
        schedule = Schedule(over(Levels.leaf({M: 4}).blocks(M, reverse=M), m=10), sms=1)
        self.assertEqual(
            [partitions.origin(M, schedule.position(tile)) for tile in range(3)], [8, 4, 0]
        )

    @parameterized.parameters(2, 5, 7, 40)
    def test_stream_k_is_even_and_knows_who_shares_each_tile(self, workers):
        schedule = Schedule(
            over(LEAF.walk_every(K).blocks(M, N, shared_by=workers), m=6, n=6, k=10), 1
        )
        jobs = [
            schedule.job(w, n) for w in range(schedule.workers) for n in range(schedule.jobs(w))
        ]
        loads = collections.Counter()
        for job in jobs:
            loads[job.worker] += job.steps[1] - job.steps[0]
            _, first, count = schedule.sharing(job)
            self.assertEqual(
                [other.worker for other in jobs if other.tile == job.tile],
                [*range(first, first + count)],
            )
        self.assertLessEqual(max(loads.values()) - min(loads.values()), 1)


class SharesTest(parameterized.TestCase):
    def test_k_across_blocks_is_partial_only_for_an_operand_that_lacks_k(self):
        partition = over(LEAF.walk_every(K).blocks(M, {K: 4}), n=2)
        self.assertEqual(share(partition, (M, N)).partial, (Scope.BLOCKS,))
        self.assertEqual(str(share(partition, (M, K))), "whole")

    def test_a_cut_into_one_tile_is_no_split(self):
        self.assertEmpty(share(over(LEAF.blocks(M, N, K), k=2), (M, N)).partial)
        self.assertEmpty(share(over(LEAF.warps({K: 2}).blocks(M, N), k=2), (M, N)).partial)

    def test_k_over_two_warps_is_partial_across_warps(self):
        partition = over(LEAF.warps({K: 2}).walk_every(K).blocks(M, N))
        self.assertEqual(share(partition, (M, N)).partial, (Scope.WARPS,))

    def test_shared_by_three_is_partial(self):
        partition = over(LEAF.walk_every(K).blocks(M, N, shared_by=3))
        self.assertEqual(share(partition, (M, N)).partial, (Scope.BLOCKS,))
        self.assertEqual(
            share(over(LEAF.blocks(M, N, K, shared_by=3)), (M, N)).partial, (Scope.BLOCKS,)
        )

    def test_several_partial_scopes_are_listed_innermost_first(self):
        levels = LEAF.lanes({K: 2}).warps({K: 2}).walk_every(K).blocks(M, N, {K: 2})
        self.assertEqual(str(share(over(levels), (M, N))), "partial across lanes, warps, blocks")

    @parameterized.parameters(
        ([{K: 32}], 0b11111),
        ([{N: 8}], 0),
        ([{N: 8, K: 4}], 0b00011),
        ([{N: 8}, {K: 4}], 0b00011),
        ([{K: 4, N: 4}], 0b01100),
        ([{K: 4}, {K: 4}], 0b01111),
    )
    def test_the_lanes_that_merge_differ_in_these_bits(self, cuts, mask):
        levels = LEAF
        for each in cuts:
            levels = levels.lanes(each)
        partition = over(levels.walk_every(K).blocks(M, N))
        found, units = share(partition, (M, N)), thread_units(partition)
        bits = sum((digit.count - 1) * units[digit] for digit in found.digits)
        self.assertEqual((bits, bool(found.partial)), (mask, bool(mask)))


class LevelsTest(parameterized.TestCase):
    def test_a_partitioning_prints_as_a_table(self):
        levels = (
            LEAF.warpgroups({M: 2})
            .walk_every(K, stages=4)
            .blocks(M, N, order=Snake(8), persistent=True)
        )
        rows = [" ".join(row.split()) for row in str(levels).splitlines()[2:]]
        self.assertEqual(rows, [
            "blocks m: all, n: all m=all n=all k=all snake of 8, persistent",
            "walk k: all m=4 n=2 k=all 4 stages",
            "warpgroups m: 2 m=4 n=2 k=2",
            "leaf m=2 n=2 k=2",
        ])  # fmt: skip

    @parameterized.parameters(
        (lambda: axes("m m"), "named twice"),
        (lambda: LEAF.blocks(M, {M: 2}), "named twice"),
        (lambda: Levels.leaf({M: 0}), "is empty"),
        (lambda: LEAF.warps({M: 0}), "cut into 0 tiles"),
        (lambda: LEAF.warps(M), "a fixed set of warps cannot take all tiles"),
        (lambda: LEAF.warps({M: Count.TURNS}), "in turns"),
        (lambda: LEAF.lanes({M: 8}).lanes({N: 8}), "multiply to 64"),
        (lambda: LEAF.lanes({M: 2}, shared_by=2), "only blocks can share"),
        (lambda: LEAF.walk_every(K, shared_by=2), "only blocks can share"),
        (lambda: LEAF.walk_every(K).blocks(M, N, shared_by=2, reverse=M), "reversed axis"),
        (
            lambda: LEAF.walk_every(K).blocks(M, N, shared_by=2, merge="relay"),
            "cannot merge by relay",
        ),
        (lambda: LEAF.blocks(M, N, K, merge="relay", persistent=True), "could wait"),
        (lambda: LEAF.blocks(M, merge="sum"), "unknown merge"),
        (lambda: LEAF.walk_every(K).blocks(K), "already takes all tiles"),
        (lambda: LEAF.warpgroups({M: 2}).lanes({N: 2}), "from the leaf up"),
        (lambda: LEAF.blocks(M).warpgroups({N: 2}), "already fills the launch"),
        (lambda: LEAF.blocks(B), "no extent for b"),
        (lambda: LEAF.blocks(N, batches=M), "also tiled"),
        (lambda: LEAF.warps({M: 2}, interleaved=M), "put a walk of it beneath"),
        (lambda: over(LEAF.blocks(M, N)), "cover 2 of the 64 elements of k"),
        (lambda: over(LEAF.blocks(M, N, K, overhang=False), m=7), "do not divide the 7"),
        (lambda: share(over(LEAF.lanes({K: 3}).blocks(M, N, K)), (M, N)), "powers of two"),
    )
    def test_nonsense_is_refused_with_cause_and_remedy(self, build, message):
        with self.assertRaisesRegex(ValueError, f"^\\w+: (?=.*; ).*{message}"):
            build()


if __name__ == "__main__":
    absltest.main()
