"""torch's operations on the GPU encode and decode as the host's kernels do."""

import pytest
import torch
from support.compression import check_compression
from support.gpu_jobs import device_of, on_gpu

pytestmark = pytest.mark.gpu


def _checked(job):
    torch.manual_seed(0)
    before = torch.get_rng_state()
    digests = check_compression(job, 2, device_of(job))
    assert torch.equal(torch.get_rng_state(), before)
    return digests


def test_a_gpu_and_the_host_get_the_same_bits():
    first, *rest = on_gpu("cuda:2,cpu:1", _checked)
    assert all(each == first for each in rest)
