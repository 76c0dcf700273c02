import pytest
import torch
from alone import BATCH, STEPS, assert_same, batch, criterion, model, sgd, sharded, train
from support.jobs import run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import Sequential

from hetccl import UsageError
from hetccl.training import Capacity, island_mesh, split_layers
from hetccl.training.mesh import arrange, fit


def split(net, mesh):
    for block in net:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return net


def _tensor_parallel(job):
    job.init_torch()
    everyone = init_device_mesh("cpu", (job.size,))
    assert_same(train(split(model(), everyone)))
    compiled = torch.compile(split(model(), everyone), backend="aot_eager", fullgraph=True)
    assert_same(train(compiled))


def test_tensor_parallelism_across_the_border_eager_and_compiled():
    run("nvidia:2,amd:1", _tensor_parallel)


def _pipeline(job):
    def three_blocks():
        return Sequential(*model(), model(hidden=14)[0])

    job.init_torch()
    mesh, want = island_mesh("pipeline", tensor=-1), train(three_blocks())
    place = mesh.get_local_rank("pipeline")
    for kind in (ScheduleGPipe, Schedule1F1B):
        part = split(three_blocks()[place : place + 1], mesh["tensor"])
        stage = PipelineStage(part, place, 3, torch.device("cpu"), group=mesh.get_group("pipeline"))
        schedule, optimizer = kind(stage, 4, criterion), sgd(part)
        for step in range(STEPS):
            schedule.step(*[batch(step)] * stage.is_first, target=batch(step))
            optimizer.step()
            optimizer.zero_grad()
        assert_same(part, want[place])

    mesh = island_mesh("data", tensor=2)
    rows = slice(BATCH // 3 * place, BATCH // 3 * (place + 1))
    assert_same(train(sharded(split(model(), mesh["tensor"]), mesh["data"]), lambda x: x[rows]))


def test_tensor_parallelism_inside_islands_with_a_pipeline_or_fsdp2_across():
    run("nvidia:4,amd:2", _pipeline)


def _split_layers(job):
    job.init_torch()
    mesh, costs = island_mesh("pipeline", data=-1), [1] * 12
    capacities = [Capacity(speed) for speed in (2, 3, 1, 1)]
    assert split_layers(costs, capacities, mesh) == [range(8), range(8, 12)]
    room = {"layer_bytes": [10] * 12, "memory": 55 if job.rank == 1 else 100}
    assert split_layers(costs, capacities, mesh, **room) == [range(5), range(5, 12)]
    with pytest.raises(UsageError, match="lacks 20 bytes"):
        split_layers(costs, capacities, mesh, layer_bytes=[10] * 12, memory=40)
    with pytest.raises(UsageError, match="ranks 0 and 3 differ"):
        split_layers([1] * (11 if job.rank == 3 else 12), capacities, mesh)
    with pytest.raises(UsageError, match="the whole mesh"):
        split_layers(costs, capacities, mesh["pipeline"])
    with pytest.raises(UsageError, match="1 layers for 2 stages"):
        split_layers([1], capacities, mesh)


def test_layers_are_split_by_the_slowest_and_the_smallest_device_of_each_stage():
    run("nvidia:2,amd:2", _split_layers)


@pytest.mark.parametrize(
    ("within", "sizes", "want"),
    [
        ({"shard": -1}, [8, 8], [8]),
        ({"shard": -1}, [8, 12], [4]),
        ({"shard": -1, "tensor": 2}, [16, 8], [4, 2]),
        ({"shard": 2}, [8, 4], [2]),
        ({"shard": -1}, [1, 1], [1]),
    ],
)
def test_the_mesh_fits_every_island(within, sizes, want, caplog):
    assert fit(within, sizes) == want
    assert not caplog.text


def test_islands_that_allow_no_sharding_are_announced(caplog):
    assert fit({"shard": -1}, [3, 2]) == [1]
    assert "saves no memory" in caplog.text


def test_rows_stay_on_one_host_where_they_can():
    islands, hosts = [[0, 1, 3, 4], [2, 5]], "abcabc"
    assert arrange(islands, hosts, 2) == [[0, 3], [1, 4], [2, 5]]
    assert arrange([[0, 1, 2, 3]], "abab", 4) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit({"shard": 4}, [8, 6]), r"\[8, 6\] ranks .* shard=4; .* divides 2"),
        (lambda: fit({"shard": -1, "tensor": -1}, [4]), "at most one -1"),
        (lambda: fit({"shard": 0}, [4]), "above 0"),
        (lambda: arrange([[0, 3], [1, 2]], "abba", 2), "consecutive ranks"),
        (island_mesh, "init_process_group"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call()
