"""Runs the `hetccl` command in a process that has imported torch already."""

import os
import sys
import tempfile

from jobs import run
from scripts import free_port

from hetccl.cli.main import main


def _command(job, arguments, prepare):
    if prepare:
        prepare()
    sys.argv = ["hetccl", *arguments]
    with tempfile.TemporaryFile("w+") as output:
        os.dup2(output.fileno(), 1)
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
        try:
            main()
        except SystemExit as end:
            output.seek(0)
            return end.code or 0, output.read()


def hetccl_command(arguments, *ranks, prepare=None):
    """The exit status and the output of each rank, which is given by its settings."""
    ranks = [{"HETCCL_VENDOR": "cpu", **rank} for rank in ranks or [{}]]
    return run(ranks, _command, arguments.split(), prepare, deadline=280)


def in_one_job(ranks):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(len(ranks))}
    return [{**job, "RANK": str(index), **rank} for index, rank in enumerate(ranks)]
