"""One all-reduce of a numpy array, over ranks of any vendors."""

import numpy as np

import hetccl

with hetccl.Communicator.from_env() as comm:
    x = np.arange(4, dtype=np.float32) * (comm.rank + 1)
    comm.all_reduce(x, op="sum")
    if comm.rank == 0:
        print(f"the sum over {comm.size} ranks is {x.tolist()}")
