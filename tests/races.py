"""Race detection for simulated kernels, including the merges that counters order.

Mosaic's interpreter runs one cluster at a time, looks for races only within it, and knows neither
counters nor atomic adds. The simulated machine names those accesses with `jax.named_scope`, and
they are checked here instead: across all clusters, with each arrival a release and an acquire.

A cluster's warpgroups do run side by side, and a simulated atomic add is a read and then a write.
A lock joins the two, so that no add is lost.
"""

import collections
import contextlib
import dataclasses
import threading
from unittest import mock

from jax._src.pallas.mosaic.interpret import race_detection_state
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory


@dataclasses.dataclass(frozen=True, eq=False)
class Access:
    cluster: int
    clock: object
    cells: object
    kind: str  # "read", "write" or "add".

    def precedes(self, other):
        return self.cluster == other.cluster and (self.clock.clock <= other.clock.clock).all()


class Merges:
    """What the warpgroups of all the kernels of one call did to partial sums and counters."""

    def __init__(self):
        self.cluster, self.races, self.lock = 0, [], threading.Lock()
        self.accesses = collections.defaultdict(list)  # By kernel and buffer.
        self.released = collections.defaultdict(set)  # By counter: the arrivals at it.
        self.acquired = collections.defaultdict(set)  # By warpgroup: the arrivals that it has seen.

    def counter(self, thread, buffer, access):
        seen, arrivals = (
            self.acquired[self.cluster, thread],
            self.released[buffer, str(access.cells)],
        )
        if access.kind == "read":
            seen |= arrivals
        else:
            arrivals |= seen | {access}

    def partial(self, thread, buffer, access):
        for earlier in self.accesses[buffer]:
            commutes = earlier.kind == access.kind != "write"
            if commutes or not race_detection_state._ranges_overlap(earlier.cells, access.cells):
                continue
            if not any(map(earlier.precedes, (access, *self.acquired[self.cluster, thread]))):
                self.races.append(f"a {earlier.kind} and a {access.kind} of {access.cells}")
        self.accesses[buffer].append(access)


def scopes_of(source_info):
    return str(source_info.name_stack).split("/") if source_info else []


def atomic_adds():
    """Holds a lock from an add's read until its write, or until the wait for its copy."""
    lock = threading.Lock()

    def wrapped(callback, before=lambda: None, after=lambda: None):
        def call(*args, source_info=None, **keywords):
            if "atomic" not in scopes_of(source_info):
                return callback(*args, source_info=source_info, **keywords)
            before()
            try:
                return callback(*args, source_info=source_info, **keywords)
            finally:
                after()

        return call

    return mock.patch.multiple(
        gpu_callbacks,
        _get=wrapped(gpu_callbacks._get, before=lock.acquire),
        _swap=wrapped(gpu_callbacks._swap, after=lock.release),
        wait_smem_to_gmem=wrapped(gpu_callbacks.wait_smem_to_gmem, after=lock.release),
    )


@contextlib.contextmanager
def raised():
    gpu_callbacks.reset_gpu_interpret_mode_state()
    detector, memory = race_detection_state.RaceDetectionState, shared_memory.GPUSharedMemory
    merges, reset, kernels = Merges(), memory.reset_per_cluster_state, {}

    def next_cluster(self):
        merges.cluster += 1
        reset(self)

    def extended(check, kind):
        def checked(self, thread, clock, buffer, cells, source_info=None):
            scopes = scopes_of(source_info)
            access = Access(merges.cluster, clock, cells, "add" if "atomic" in scopes else kind)
            kernels[id(self)] = self  # Each kernel has a detector, which this keeps distinct.
            with merges.lock:
                if "counter" in scopes:
                    merges.counter(thread, (id(self), buffer), access)
                elif "partial" in scopes:
                    merges.partial(thread, (id(self), buffer), access)
            if not {"counter", "partial", "atomic"} & set(scopes):
                check(self, thread, clock, buffer, cells, source_info)

        return checked

    with (
        atomic_adds(),
        mock.patch.object(memory, "reset_per_cluster_state", next_cluster),
        mock.patch.object(detector, "check_read", extended(detector.check_read, "read")),
        mock.patch.object(detector, "check_write", extended(detector.check_write, "write")),
    ):
        yield
    assert not merges.races, f"there is a race between {merges.races[0]}"
    assert not (gpu_callbacks._races and gpu_callbacks._races.races_found), "there is a race"
