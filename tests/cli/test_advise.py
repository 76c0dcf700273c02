"""`hetccl advise`."""

import json

import pytest
from typer.testing import CliRunner

from hetccl.cli.main import app
from hetccl.engine.errors import UsageError

LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
SIZES = ["--batch", "256", "--length", "4096"]


def advise(*words):
    words = ["advise", *SIZES, *map(str, words)]
    return CliRunner().invoke(app, words, catch_exceptions=False).output


def layouts(*words):
    document = json.loads(advise(*words, "--json"))
    assert (document["version"], document["simulated"]) == (1, True)
    return {each["layout"]: each for each in document["layouts"]}


def two_hosts(folder, gbps):
    hosts = [
        {"name": v, "vendor": v, "devices": 8, "nics": [{"names": "e0", "gbps": gbps}]}
        for v in ("nvidia", "amd")
    ]
    (path := folder / "cluster.json").write_text(json.dumps({"hetccl": 1, "hosts": hosts}))
    return path


def test_the_first_line_says_whether_the_extra_nodes_pay(tmp_path):
    assert advise(two_hosts(tmp_path, 400), "--model", "7B").startswith("The extra nodes pay: ")
    slow = advise(two_hosts(tmp_path, 0.1), "--model", "7B")
    assert slow.startswith("The extra nodes pay only if you change the arithmetic")
    assert "SIMULATED" in slow and "NOMINAL" in slow and "sync_every=" in slow
    weak = advise(two_hosts(tmp_path, 400), "--model", "7B", "--speed", "nvidia=10,amd=9000")
    assert weak.startswith("The extra nodes do not pay")


def test_the_predictions_follow_the_wire_and_the_given_speeds(tmp_path):
    given = ["--model", "1B", "--speed", "nvidia=50000,amd=25000", "--memory", "0=500,1=500"]
    found = layouts(two_hosts(tmp_path, 0.5), *given, "--batch", 24)
    wire = 4e9 / (0.5e9 / 8)
    for name, part in (("DDP", 1), ("DDP, bf16", 1 / 2), ("DDP, int8", 132 / 512)):
        assert 24 * 4096 / found[name]["tokens_per_second"] == pytest.approx(wire * part, rel=0.05)
        assert found[name]["bottleneck"] == "the border"
        assert found[name]["changes_arithmetic"] == (part < 1)
    assert found["DDP, local steps"]["tokens_per_second"] == pytest.approx(8 * 75000, rel=0.05)
    assert "NOMINAL" not in advise(two_hosts(tmp_path, 0.5), *given)


def test_of_layouts_that_are_about_as_fast_the_plainest_comes_first(tmp_path):
    assert next(iter(layouts(two_hosts(tmp_path, 3200), "--model", "1B"))) == "DDP"


def test_devices_that_a_small_batch_leaves_idle_gain_nothing(tmp_path):
    words = ["--model", "1B", "--batch", 4, "--speed", "nvidia=9000,amd=9000"]
    assert advise(two_hosts(tmp_path, 400), *words).startswith("The extra nodes do not pay")


def test_a_model_that_fits_nowhere_is_told_the_memory_that_would_do(tmp_path):
    words = [two_hosts(tmp_path, 100), "--model", "70B", "--recompute", "--memory"]
    first = advise(*words, "nvidia=40,amd=40").splitlines()[0]
    assert first.startswith("The model fits no layout")
    enough = 40 + float(first.split("lacks ")[1].split()[0])
    assert "fits no layout" not in advise(*words, f"nvidia={enough},amd={enough}")
    assert "fits no layout" in advise(*words, f"nvidia={enough - 0.2},amd={enough - 0.2}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_is_read_as_people_save_it(tmp_path, encoding):
    text = json.dumps(LLAMA_7B, indent=2)
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    document = json.loads(advise(two_hosts(tmp_path, 100), "--model", tmp_path, "--json"))
    assert document["parameters"] == pytest.approx(6_738_415_616, rel=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "meta/llama"], "download the model's config.json"),
        (["--model", "7"], "from 10K to 100T"),
        (["--model", __file__], "is not a transformer's configuration"),
        (["--model", "7B", "--speed", "intel=3"], r"use the number or vendor of 0 \(nvidia\)"),
        (["--model", "7B", "--memory", "amd=80GB"], "with no unit"),
        (["--model", "7B", "--speed", "amd=nan"], "above 0"),
        (["--model", "7B", "--speed", "amd=3", "--tflops", "1=3"], "give one"),
    ],
)
def test_bad_input_is_refused_with_the_fix(words, message):
    with pytest.raises(UsageError, match=message):
        advise("two-sites", *words)
