"""The command line that the scripts have in common."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import llama
import transformers
import typer
from typer import Argument, Option

import hetccl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path("llama-output")

Text = Annotated[Path, Argument(exists=True, dir_okay=False, help="UTF-8, on every host.")]
Model = Annotated[
    str, Option(help=f"A hub name, a folder, or '{llama.TINY}' for a small random model.")
]
Batch = Annotated[int, Option(min=1, help="Rows a step, over all ranks.")]
Length = Annotated[int, Option(min=1, help="Tokens a row.")]
Steps = Annotated[int | None, Option(min=1, help="In all. By default, one epoch.")]
Rate = Annotated[float, Option(min=0, help="The learning rate.")]
SaveEvery = Annotated[int, Option(min=1, help="Steps between checkpoints.")]


def run(main: Callable[..., None]) -> None:
    transformers.logging.disable_progress_bar()
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    try:
        app()
    except (hetccl.HetcclError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
