"""Scripts that know nothing of hetccl, on a mixed pool with CUDA tensors."""

import os
import runpy
from pathlib import Path

import pytest
import torch
from support.jobs import ranks_of
from support.scripts import by_hand

SCRIPTS = Path(__file__).with_name("scripts")
FRAMEWORKS = Path(__file__).parents[2] / "build/frameworks"


def results(layout, script, folder, replace="1"):
    """The backend, the device and the numbers of each result that a rank printed."""
    ranks = ranks_of(layout)
    for rank, settings in enumerate(ranks):
        settings.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(len(ranks)), HOME=str(folder))
        settings.update(HETCCL_REPLACE_NCCL=replace, TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
        settings.update(PYTHONPATH=f"{os.environ['PYTHONPATH']}:{FRAMEWORKS}")
    outcomes = by_hand(ranks, [SCRIPTS / script, folder])
    assert not any(each.returncode for each in outcomes), "\n".join(e.stderr for e in outcomes)
    said = "".join(each.stdout + each.stderr for each in outcomes)
    assert said.count("since HETCCL_REPLACE_NCCL is set") == int(replace)
    lines = (line.split() for line in said.splitlines() if line.startswith("RESULT "))
    return [(backend, device, list(map(float, rest))) for _, backend, device, *rest in lines]


@pytest.fixture(scope="module")
def weights_of_one_process():
    problem = runpy.run_path(str(SCRIPTS / "problem.py"))
    model = problem["Model"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=problem["RATE"])
    for _ in range(problem["STEPS"]):
        optimizer.zero_grad()
        model(problem["DATA"])["loss"].backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.parametrize(
    ("framework", "runs"), [("trainer", 1), ("lightning", 1), ("deepspeed", 3)]
)
def test_it_equals_one_process(framework, runs, weights_of_one_process, tmp_path):
    want = "hetccl", "cuda", pytest.approx(weights_of_one_process, abs=2e-6)
    assert results("cuda:2,rocm:1", f"with_{framework}.py", tmp_path) == [want] * 3 * runs


def test_a_megatron_gpt_with_tensor_parallelism_across_vendors_equals_nccl(tmp_path):
    (backend, _, losses), _ = results("cuda:2", "with_megatron.py", tmp_path, replace="0")
    assert backend == "nccl" and losses[-1] < 0.9 * losses[0]
    want = "hetccl", "cuda", pytest.approx(losses, rel=1e-5)
    assert results("cuda:1,rocm:1", "with_megatron.py", tmp_path) == [want] * 2
