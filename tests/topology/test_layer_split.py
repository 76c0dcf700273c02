import random
from itertools import combinations, pairwise

import pytest

from hetccl.topology.layer_split import split


@pytest.mark.parametrize("seed", range(40))
def test_the_split_is_the_best_of_all_that_there_are(seed):
    rng = random.Random(seed)
    stages = rng.randint(1, 4)
    costs = [rng.randint(0, 9) for _ in range(rng.randint(stages, 9))]
    speeds = [rng.uniform(1, 4) for _ in range(stages)]
    room = [rng.randint(1, 6) for _ in range(stages)]

    def badness(parts):
        lacking = max(0, *(len(part) - room[n] for n, part in enumerate(parts)))
        slowest = max(sum(costs[i] for i in part) / speeds[n] for n, part in enumerate(parts))
        return lacking, 0 if lacking else slowest

    cuts = combinations(range(1, len(costs)), stages - 1)
    best = min(badness([range(*ends) for ends in pairwise([0, *at, len(costs)])]) for at in cuts)
    found = split(costs, speeds, lambda stage, layers: len(layers) - room[stage])
    assert [layer for part in found.stages for layer in part] == [*range(len(costs))]
    assert badness(found.stages) == best and found.missing_bytes == best[0]
