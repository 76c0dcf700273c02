"""The `hetccl` command."""

import sys
from functools import partial
from importlib.metadata import version
from typing import Annotated

import typer

from hetccl.cli.advise.command import advise
from hetccl.cli.bench.command import bench
from hetccl.cli.bench.ignored_flags import BenchCommand
from hetccl.cli.diagnose import diagnose
from hetccl.cli.doctor.command import doctor
from hetccl.cli.help_text import Command
from hetccl.cli.place import place
from hetccl.cli.plan.command import plan
from hetccl.cli.run.command import CONTEXT_SETTINGS, run
from hetccl.cli.selftest.command import selftest
from hetccl.cli.status import status
from hetccl.cli.store import store
from hetccl.cli.topo import topo
from hetccl.engine.errors import HetcclError, UsageError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_command = partial(app.command, cls=Command)
_command(short_help="Start a job on some hosts.", context_settings=CONTEXT_SETTINGS)(run)
_command(short_help="Check devices, NICs and links before a job.")(doctor)
_command(short_help="Time and check collectives.", cls=BenchCommand)(bench)
_command(short_help="Test hetccl on your hardware, and write a report.")(selftest)
_command(short_help="Predict whether more nodes make training faster.")(advise)
_command(short_help="Draw a described cluster, or this host.")(topo)
_command(short_help="Simulate a collective on a described cluster.")(plan)
_command(short_help="Choose hosts for a job, and replace failed ones.")(place)
_command(short_help="Say why a job is stuck, slow or has failed.")(diagnose)
_command(short_help="Show a running job's ranks and counters.")(status)
_command(short_help="Serve the membership of elastic jobs.")(store)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hetccl {version('hetccl')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Collectives that let NVIDIA, AMD and Ascend devices train one model together."""


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], "hetccl", standalone_mode=False))
    except HetcclError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except typer.TyperException as error:
        message = error.format_message().rstrip(".")
        _fail(message if message.endswith("?") else f"{message}; see --help", 2)


def _fail(message: str, status: int) -> None:
    print(f"hetccl: {message}", file=sys.stderr)
    sys.exit(status)
