import json

from support.scripts import finish, start


def test_every_check_passes_on_cuda_tensors_and_is_labelled_as_emulated(tmp_path):
    path = tmp_path / "report.json"
    flags = ["--vendors", "nvidia:2,cpu:1", "--no-emulate", "--size", "1M", "--output", path]
    flags += ["--timeout", "40"]  # So that a stuck check is reported before this test gives up.
    (outcome,) = finish(start(["-m", "hetccl.cli", "selftest", *flags]))
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    report = json.loads(path.read_text())
    assert report["passed"] and report["emulated"]
