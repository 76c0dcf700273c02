"""Runs the examples as the ranks of a job."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path

import torch

from hetccl.training import balance
from support.jobs import patch, run
from support.scripts import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA = EXAMPLES / "05_llama"
TEXT = "".join(f"{n} · {n} é {n * n}.\n" for n in range(12))


def run_script(job, port, script, arguments):
    os.environ.update(RANK=str(job.rank), WORLD_SIZE=str(job.size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    sys.argv = [str(script), *(str(word).format(rank=job.rank) for word in arguments)]
    sys.path.insert(0, str(script.parent))
    torch.manual_seed(job.rank)
    if (
        script.parent == LLAMA
    ):  # Its rounding depends on the split, so that must be the same in every run.
        patch(balance, "measure_speed", lambda step, *_: step() or 1 + job.rank)
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(out):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as end:
            out.write(end.code or "")
    return out.getvalue()


def example(layout, script, *arguments):
    """What rank 0 printed."""
    return run(layout, run_script, free_port(), script, arguments)[0]


def losses(output):
    return [float(loss) for loss in re.findall(r"(?:step|epoch) \d+: .*?loss ([\d.]+)", output)]


def llama(layout, folder, *arguments, text="text.txt", model="tiny", script="train.py"):
    common = ["--model", model, "--output", folder / "out", "--length", 16, "--batch", 5]
    return example(layout, LLAMA / script, folder / text, *common, "--lr", 0.01, *arguments)
