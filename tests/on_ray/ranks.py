"""What the ranks of the tests' jobs run."""

import os
import time

import numpy as np

import hetccl


def work(folder, store):
    """Until told to stop, sums the hosts' numbers. It leaves a file for each set of hosts."""
    me, total = int(os.environ["HETCCL_HOSTID"][1:]), np.zeros(1, "int64")
    with hetccl.ElasticGroup(store, timeout=100, state={"total": total}) as group:
        while True:
            with group.step():
                x = np.array([1 << me, (folder / "stop").exists()], "int64")
                contributors = group.all_reduce(x).contributors
                numbers = [number for number in range(16) if x[0] >> number & 1]
                assert len(numbers) == len(contributors) and me in numbers
                total += x[0]
            (folder / "".join(map(str, numbers))).touch()
            if x[1]:
                return me, group.id, int(total[0])
            time.sleep(0.05)


def fail(store):
    if os.environ["RANK"] == "0":
        raise KeyError("a bug")
    time.sleep(600)


def device(store):
    with hetccl.ElasticGroup(store, timeout=100) as group:
        group.barrier()  # So both hold their devices at once.
    return os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ["LOCAL_RANK"]
