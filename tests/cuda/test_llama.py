"""The Llama fine-tune on CUDA tensors, in a mixed pool, against one process."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support.elastic_jobs import serving
from support.example_runs import LLAMA, TEXT, llama, losses, run_script
from support.jobs import run
from support.scripts import free_port

STEPS = 3
POOL = "cuda:2,rocm:1,amd:1"  # The last has host tensors.


def _in_float32(job, *arguments):
    """On a device the example computes in bfloat16, whose rounding would hide a small error."""
    with mock.patch.object(torch, "autocast", return_value=contextlib.nullcontext()):
        output = run_script(job, *arguments)
    has_cuda_tensors = torch.cuda.is_initialized() and torch.cuda.max_memory_allocated() > 0
    assert has_cuda_tensors == (os.environ["HETCCL_EMULATE"] == "0")
    return output


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The folder of one process on the CPU, and its losses."""
    folder = tmp_path_factory.mktemp("alone")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder, losses(llama("cpu", folder, "--steps", STEPS, "--save-every", 1))


def check_equal(alone, folder, layout, script, *options):
    reference, want = alone
    arguments = [reference / "text.txt", "--model", "tiny", "--output", folder, "--length", 16]
    arguments += ["--batch", 5, "--lr", 0.01, "--steps", STEPS, "--save-every", 1, *options]
    output = run(layout, _in_float32, free_port(), script, arguments)[0]
    assert len(want) == STEPS and losses(output) == pytest.approx(want, abs=2e-4), output
    ours, theirs = (load_file(f / "model/model.safetensors") for f in (folder, reference / "out"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("parallel", "layout"), [("ddp", POOL), ("hsdp", "cuda:2,amd:2")])
def test_it_equals_one_process(alone, tmp_path, parallel, layout):
    check_equal(alone, tmp_path, layout, LLAMA / "train.py", "--parallel", parallel)


def test_the_pipeline_equals_one_process(alone, tmp_path):
    check_equal(alone, tmp_path, "cuda:1,rocm:1", LLAMA / "train_pipeline.py")


def test_the_elastic_form_equals_one_process(alone, tmp_path):
    with serving() as url:
        script = LLAMA / "train_elastic.py"
        check_equal(alone, tmp_path, POOL, script, "--store", url, "--ranks", 4)


def test_it_learns_the_same_in_bfloat16_as_it_is_written(alone, tmp_path):
    reference, want = alone
    options = ["--steps", STEPS, "--save-every", 1, "--parallel", "hsdp"]
    output = llama("cuda:2,rocm:2", tmp_path, *options, text=reference / "text.txt")
    assert losses(output) == pytest.approx(want, abs=0.02), output
