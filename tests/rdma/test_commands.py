"""`hetccl bench` and `hetccl doctor` on two Soft-RoCE rails."""

import json
import re
import sys

import pytest
from support.commands import hetccl_command, in_one_job
from test_jobs import limit_memlock

pytestmark = pytest.mark.rdma


def test_bench_uses_both_rails():
    arguments = "bench --vendors nvidia,amd -b 1M -e 1M -n 2 -w 1"
    ((status, output),) = hetccl_command(arguments, {"HETCCL_TRANSPORT": "rdma"})
    assert status == 0 and "# Out of bounds values : 0 OK" in output
    assert "# Links from ranks 0, 1, 2, 3: rdma\n#  Data is in device memory" in output
    rails = re.findall(r"#  (rxe\d):1 to \1:1: ([\d.]+) ([KM])iB sent", output)
    sent = {name: float(amount) / (1024 if unit == "K" else 1) for name, amount, unit in rails}
    # Their shares follow their speeds, which depend on what else this machine is doing.
    assert sent.keys() == {"rxe0", "rxe1"} and sum(sent.values()) == pytest.approx(16, rel=0.01)


def findings(output):
    ranks = json.loads(output)["ranks"]
    return [{finding["subject"]: finding for finding in rank["findings"]} for rank in ranks]


def test_doctor_measures_each_rail_between_hosts_and_checks_it_with_pyverbs():
    ranks = [
        {"HETCCL_HOSTID": "a", "HETCCL_VENDOR": "nvidia", "HETCCL_EMULATE": "1"},
        {"HETCCL_HOSTID": "b"},
    ]
    (status, output), (other_status, silence) = hetccl_command(
        "doctor --json -T 250", *in_one_job(ranks)
    )
    assert (status, other_status, silence) == (0, 0, ""), re.findall(r"fail.*\n.*\n.*", output)
    on_device, on_host = findings(output)
    for port in ("rxe0:1", "rxe1:1"):
        assert "RoCE, active" in on_host[port]["text"] and "MTU 4096" in on_host[port]["text"]
        for found, peer in ((on_device, "b"), (on_host, "a")):
            rail = found[f"rail {port} to {port} on {peer}"]
            assert rail["gbps"] > 0 and "checked by pyverbs" in rail["text"]
        assert "registered as peer memory" in on_device[f"direct path on {port}"]["text"]
        assert "there and back, checked" in on_device[f"device memory through {port}"]["text"]
    assert "GID 1 (192.0.2.1)" in on_host["rxe0:1"]["text"]


def hide_pyverbs():
    sys.modules["pyverbs"] = None


def test_doctor_tests_one_hosts_rails_by_itself():
    ((status, output),) = hetccl_command("doctor -T 250", prepare=hide_pyverbs)
    assert status == 0 and len(re.findall(r"rail rxe.*Gb/s.*checked by hetccl", output)) == 2


def test_doctor_fails_on_a_low_memlock_limit_and_names_the_fix():
    ((status, output),) = hetccl_command("doctor", prepare=limit_memlock)
    assert status == 1
    assert re.search(r"fail +rxe0:1: the memlock limit.*\n +Fix: run `ulimit -l unlimited`", output)
