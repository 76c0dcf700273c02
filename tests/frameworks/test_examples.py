import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.example_runs import EXAMPLES, TEXT, example, llama, losses
from support.jobs import ranks_of
from support.scripts import finish, free_port, start


def test_every_example_is_run_here():
    names = [path.stem for path in sorted(EXAMPLES.glob("[0-9]*"))]
    assert names == [
        "01_all_reduce",
        "02_ddp",
        "03_unequal_devices",
        "04_hsdp",
        "05_llama",
        "06_replicate",
    ]


def test_all_reduce_with_a_torchrun_for_each_vendor():
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={free_port()}", "--nproc-per-node=1"]
    first, second = finish(
        *(
            start([*launcher, f"--node-rank={node}", EXAMPLES / "01_all_reduce.py"], settings)
            for node, settings in enumerate(ranks_of("nvidia,amd"))
        )
    )
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert first.stdout == "the sum over 2 ranks is [0.0, 3.0, 6.0, 9.0]\n"


@pytest.mark.parametrize("name", ["02_ddp", "03_unequal_devices", "04_hsdp"])
def test_small_examples_learn(name):
    assert losses(example("nvidia:2,amd:2", EXAMPLES / f"{name}.py"))[-1] < 0.05


def test_the_replicated_loop_learns_and_resumes_on_another_pool(tmp_path):
    first, again = (
        example(layout, EXAMPLES / "06_replicate.py", tmp_path)
        for layout in ("nvidia:2,amd", "cpu")
    )
    assert "after 63 steps on members (0, 1, 2)" in first and float(first.split()[-1]) < 0.2
    assert "resumes at step 63" in again and again.split()[-1] == first.split()[-1]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path


def test_llama_equals_one_process_through_resumes_on_other_pools(folder):
    """The 11 rows make batches of 5, 5 and 1, and the last row is padded."""
    (alone := folder / "alone").mkdir()
    want = losses(llama("cpu", alone, "--steps", 9, "--save-every", 1, text="../text.txt"))
    assert len(want) == 9 and want[-1] < want[0] - 1

    # The same text, with a BOM, CRLF and its accents apart from their letters.
    decomposed = TEXT.replace("é", "e\u0301")
    (folder / "windows.txt").write_text(decomposed, encoding="utf-8-sig", newline="\r\n")
    got = []
    for layout, arguments in (
        ("nvidia:2,amd:1", ["--steps", 2, "--parallel", "fsdp2", "--limit", 2]),
        ("ascend:2,amd:1", ["--steps", 5]),
        ("nvidia:2,amd:2", ["--steps", 9, "--parallel", "hsdp"]),
    ):
        output = llama(layout, folder, *arguments, "--save-every", 1, text="windows.txt")
        assert "tokens/s" in output and "the model is in" in output, output
        got += losses(output)
    assert got == pytest.approx(want, abs=2e-4)
    ours, theirs = (load_file(each / "out/model/model.safetensors") for each in (folder, alone))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    assert len({(each / "out/model/config.json").read_text() for each in (folder, alone)}) == 1

    # The exported folder is a model to start from, and one that has learnt.
    (again := folder / "again").mkdir()
    output = llama("cpu", again, "--steps", 1, text="../text.txt", model=folder / "out/model")
    assert losses(output)[0] < want[0] - 1

    checkpoint = (folder / "out/checkpoint.pt").read_bytes()
    (folder / "other.txt").write_text(TEXT.upper(), encoding="utf-8")
    assert "another --output" in llama("cpu:2", folder, text="other.txt")
    assert (folder / "out/checkpoint.pt").read_bytes() == checkpoint
    (folder / "out/checkpoint.pt").write_bytes(checkpoint[:1000])
    assert "checkpoint.pt cannot be read" in llama("cpu:2", folder)


def test_llama_as_a_pipeline_equals_one_process_and_shares_its_checkpoints(folder):
    (alone := folder / "alone").mkdir()
    want = losses(llama("cpu", alone, "--steps", 7, "--save-every", 1, text="../text.txt"))
    got = []
    for layout, steps, script in (
        ("nvidia:2,amd:2", 3, "train_pipeline.py"),
        ("cpu", 4, "train.py"),
        ("nvidia,amd", 7, "train_pipeline.py"),
    ):
        got += losses(llama(layout, folder, "--steps", steps, "--save-every", 1, script=script))
    assert got == pytest.approx(want, abs=2e-4)
    ours, theirs = (load_file(each / "out/model/model.safetensors") for each in (folder, alone))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def test_llama_learns_with_compression_and_local_steps_and_resumes_on_other_shards(folder):
    options = ["--compress", "int8", "--sync-every", 4, "--shard", "--steps"]
    first, again = (
        llama(layout, folder, *options, steps, script="train_slow_link.py")
        for layout, steps in (("nvidia:2,amd:1", 12), ("nvidia:1,amd:2", 16))
    )
    assert (len(losses(first)), len(losses(again))) == (12, 4), first + again
    assert losses(again)[0] < losses(first)[0] - 1 and "the model is in" in again


def test_llama_refuses_hosts_with_different_texts(folder):
    for rank, text in enumerate((TEXT, TEXT.upper())):
        (folder / f"{rank}.txt").write_text(text, encoding="utf-8")
    assert "rank 1 and rank 0 differ in tokens" in llama("cpu:2", folder, text="{rank}.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "too short"), (TEXT.encode("utf-16"), "not UTF-8 at byte 0")],
    ids=["empty", "utf-16"],
)
def test_llama_refuses_a_bad_text(folder, content, message):
    (folder / "text.txt").write_bytes(content)
    assert message in llama("cpu", folder)


def test_llama_goes_on_from_a_checkpoint_of_release_0_3(folder):
    (folder / "out").mkdir()
    shutil.copy(
        Path(__file__).parents[1] / "compatibility/release-0.3.0/checkpoint.pt", folder / "out"
    )
    output = llama("cpu", folder, "--steps", 4, "--save-every", 1)
    assert losses(output) == pytest.approx([4.6250, 4.2655], abs=2e-4)  # As that release went on.
