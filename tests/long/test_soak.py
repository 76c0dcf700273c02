"""A million mixed calls, each checked, with every rank's memory, descriptors and threads flat."""

import gc
import os
import random

import numpy as np
import psutil
from support.definitions import FOLDS, data
from support.jobs import run

from hetccl.core.plan_cache import MAX_CACHED

CALLS = int(os.environ.get("SOAK_CALLS", 1_000_000))
ROUNDS = 100
WARM_UP_GROUPS = 400  # The planner's caches remember about this many that have closed.
LAYOUT = "cpu:2,nvidia:2,amd:1@other"  # The last is reached over TCP.
# Each group's members, and its share of the calls.
GROUPS = {
    "one cpu island, on its board": ((0, 1), 0.60),
    "two islands, in shared memory": ((1, 2), 0.10),
    "two islands, over TCP": ((0, 4), 0.15),
    "one emulated island": ((2, 3), 0.10),
    "three islands, over both": ((0, 1, 2, 3, 4), 0.05),
}
ROOTED = ("reduce", "broadcast", "gather", "scatter")
KINDS = (*ROOTED, "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send", "barrier")
TYPES = ("uint8", "int32", "int64", "float16", "float32", "float64")
COUNTS, LARGEST, SHIFTS = (1, 13, 256, 3000), 100_000, 64
TAGS = 100  # A group keeps a counter for each that it has seen.
MAX_GROWTH = 2 << 20


class Member:
    """The members of a group make the same choices, from the same seed."""

    def __init__(self, comm, seed, inputs):
        self.comm, self.random, self.inputs = comm, random.Random(seed), inputs

    def fill_plan_caches(self):
        """Calls of a new size are so rare that they would take many millions to do this."""
        for kind in ("all_reduce", "all_to_all", "send"):
            for _ in range(MAX_CACHED):
                self.call([kind], new_size_odds=1)

    def call(self, kinds=KINDS, new_size_odds=200):
        comm, choice, below = self.comm, self.random.choice, self.random.randrange
        kind, root, op = choice(kinds), below(comm.size), choice(("sum", "max"))
        count = choice(COUNTS) if below(new_size_odds) else below(1, LARGEST)
        rows = self.inputs[choice(TYPES)][: comm.size, below(SHIFTS) :]
        blocks = rows[:, : comm.size * count].reshape(comm.size, comm.size, count)
        firsts, ours, is_root = blocks[:, 0], blocks[:, comm.rank], comm.rank == root
        x, whole = firsts[comm.rank], blocks[comm.rank]
        out = np.zeros_like(firsts if kind in ("all_gather", "gather", "all_to_all") else x)
        if kind == "all_reduce":
            comm.all_reduce(x, op, out=out)
            want = FOLDS[op].reduce(firsts, dtype=x.dtype)
        elif kind == "reduce":
            comm.reduce(x, root, op, out=out)
            want = FOLDS[op].reduce(firsts, dtype=x.dtype) if is_root else 0
        elif kind == "reduce_scatter":
            comm.reduce_scatter(out, whole, op)
            want = FOLDS[op].reduce(ours, dtype=x.dtype)
        elif kind == "broadcast":
            comm.broadcast(x, root, out=out)
            want = firsts[root]
        elif kind == "all_gather":
            comm.all_gather(out, x)
            want = firsts
        elif kind == "gather":
            comm.gather(out, x, root)
            want = firsts if is_root else 0
        elif kind == "scatter":
            comm.scatter(out, whole, root)
            want = ours[root]
        elif kind == "all_to_all":
            comm.all_to_all(out, whole)
            want = ours
        elif kind == "send":
            sending = comm.send(x, (comm.rank + 1) % comm.size, tag := below(TAGS), async_op=True)
            comm.recv(out, (comm.rank - 1) % comm.size, tag)
            sending.wait()
            want = firsts[comm.rank - 1]
        else:
            return comm.barrier()
        assert (out == want).all(), (kind, count, x.dtype)


def _soak(job):
    world, me, readings = job.comm(timeout=300), psutil.Process(), []
    length = job.size * LARGEST + SHIFTS
    inputs = {t: np.stack([data(rank, length, t) for rank in range(job.size)]) for t in TYPES}
    members = [
        (Member(comm, name, inputs), round(CALLS * share / ROUNDS))
        for name, (ranks, share) in GROUPS.items()
        if (comm := world.subgroup(ranks))
    ]

    def use_a_passing_group(seed):
        with world.subgroup(range(job.size)) as passing:
            Member(passing, seed, inputs).call()

    for member, _ in members:
        member.fill_plan_caches()
    for seed in range(WARM_UP_GROUPS):
        use_a_passing_group(ROUNDS + seed)
    gc.collect()
    gc.freeze()
    for seed in range(ROUNDS):
        for member, calls in members:
            for _ in range(calls):
                member.call()
        use_a_passing_group(seed)
        gc.collect()
        world.barrier()
        readings.append((me.memory_info().rss, me.num_fds(), me.num_threads()))
        world.barrier()
        if job.rank == 0:
            print(end=".", flush=True)
    return np.array(readings)


def test_soak():
    """The allocators have the first half to settle."""
    settled = [readings[ROUNDS // 2 :] for readings in run(LAYOUT, _soak, deadline=7200)]
    for rank, (rss, fds, threads) in enumerate(readings.T for readings in settled):
        mebibytes = " ".join(f"{each / 2**20:.1f}" for each in (*rss[::10], rss[-1]))
        print(f"rank {rank}: {mebibytes} MiB; {np.unique(fds)} fds; {np.unique(threads)} threads")
    for rss, fds, threads in (readings.T for readings in settled):
        assert np.median(rss[-10:]) - np.median(rss[:10]) < MAX_GROWTH
        assert min(fds[-10:]) <= min(fds[:10]) and min(threads[-10:]) <= min(threads[:10])
