"""torch's elementwise operations and their emulation both give what numpy does."""

from types import SimpleNamespace

import numpy as np
import pytest
from emulated_ranks import every_vendor, run_ranks
from numpy.testing import assert_array_equal
from vendor_reference import divided, reduced, sample, stored

from hetccl.engine.datatypes import FLOAT16, INTEGERS, UINT8, UINT32, Op, Reduction
from hetccl.engine.errors import VendorError
from hetccl.vendors import VENDORS
from hetccl.vendors.elementwise import NpuElementwise, TorchElementwise

COUNT = 1031
DIVISORS = (1, 3, 127, 128, 129, 255, 256, 300, 32768, 70_000, 2**31, 2**32 + 1)


class Host:
    """Stands in for a rank, with torch's CPU as the device."""

    stream = 0

    def __init__(self):
        self.elementwise = TorchElementwise()
        self._arrays = {}

    def put(self, array):
        copy = array.view(np.uint8).copy()
        self._arrays[copy.ctypes.data] = copy
        return copy.ctypes.data

    def get(self, address, nbytes):
        return self._arrays[address][:nbytes]


def check_combine(device, how):
    inputs = [sample(how.dtype, COUNT, seed) for seed in range(2)]
    expected = stored(reduced(how.op, inputs), how.dtype)
    for target in range(3):
        a, b = (device.put(stored(values, how.dtype)) for values in inputs)
        dst = (a, b, device.put(np.zeros_like(expected)))[target]
        device.elementwise.combine(dst, a, b, expected.nbytes, how, device.stream)
        assert_array_equal(device.get(dst, expected.nbytes), expected, str(how))


def check_divide(device, dtype):
    values = sample(dtype, COUNT, 0).copy()
    if dtype in INTEGERS:
        values[:2] = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    # Floats are divided in float32, which cannot hold the last divisor.
    for divisor in DIVISORS if dtype in INTEGERS else DIVISORS[:-1]:
        expected = stored(divided(values, divisor), dtype)
        src = device.put(stored(values, dtype))
        for dst in (device.put(np.zeros_like(expected)), src):
            device.elementwise.divide(dst, src, expected.nbytes, dtype, divisor, device.stream)
            assert_array_equal(device.get(dst, expected.nbytes), expected, f"{dtype} / {divisor}")


def check_nan(device):
    values = np.float16([np.nan, 1])
    for op in (Op.MIN, Op.MAX):
        a, b = device.put(values), device.put(values[::-1].copy())
        device.elementwise.combine(a, a, b, 4, Reduction(FLOAT16, op), device.stream)
        assert np.isnan(device.get(a, 4).view(np.float16)).all()


def check_table(device, table):
    for how in sorted(table):
        if how.op is Op.AVG:
            check_divide(device, how.dtype)
        else:
            check_combine(device, how)
    check_nan(device)


@every_vendor
def test_torch_computes_the_whole_table(vendor):
    check_table(Host(), VENDORS[vendor].capabilities.elementwise)


@every_vendor
def test_the_emulation_computes_the_whole_table(vendor):
    run_ranks([vendor], check_table, VENDORS[vendor].capabilities.elementwise)


def test_memory_that_was_first_used_in_inference_mode_can_be_used_outside_it():
    import torch

    host, how = Host(), Reduction(UINT8, Op.SUM)
    buffer = host.put(np.uint8([3]))
    with torch.inference_mode():
        host.elementwise.combine(buffer, buffer, buffer, 1, how, 0)
    host.elementwise.combine(buffer, buffer, buffer, 1, how, 0)
    assert host.get(buffer, 1).item() == 12


def test_an_error_of_torchs_becomes_a_vendor_error():
    with pytest.raises(VendorError, match=r"torch failed on uint32 elements: .*not implemented"):
        check_combine(Host(), Reduction(UINT32, Op.MAX))


def test_an_npu_operation_runs_on_our_stream_and_leaves_torchs_queue(monkeypatch):
    import torch  # Not at the top, where every rank's process would import it too.

    host, log = Host(), []
    buffer = host.put(np.uint8([3]))

    class Stream:
        device, device_index = torch.device("cpu"), 5

        def __init__(self, *name):
            self.name = name

        @property
        def npu_stream(self):
            log.append(("drained", self.name))

    def use(stream):
        log.append((stream.name, host.get(buffer, 1).item()))

    def construct(layout, storage):
        shape = layout["storage_offset"], layout["size"], layout["stride"]
        return torch.empty(0, dtype=layout["dtype"]).set_(storage, *shape)

    npu = SimpleNamespace(ExternalStream=Stream, set_stream=use, current_stream=Stream)
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    native = SimpleNamespace(
        _construct_storage_from_data_pointer=torch._C._construct_storage_from_data_pointer,
        _construct_NPU_Tensor_From_Storage_And_Metadata=construct,
    )
    elementwise = NpuElementwise(SimpleNamespace(_C=native, npu=npu), lambda: 5)
    elementwise.combine(buffer, buffer, buffer, 1, Reduction(UINT8, Op.SUM), 1234)
    assert log == [((1234, 5), 3), ((5,), 6), ("drained", (1234, 5)), ("drained", ())]
