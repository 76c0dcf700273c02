"""The flags of nccl-tests and rccl-tests that mean nothing here, so that their lines still run."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from hetccl.cli.help_text import Command

_IGNORED = {
    "-p": "--parallel_init",
    "-y": "--stream_null",
    "-G": "--cudagraph",
    "-C": "--report_cputime",
    "-S": "--report_timestamps",
    "-R": "--local_register",
    "-x": "--cta_policy",
    "-D": "--device_implementation",
    "-V": "--device_cta_count",
    "-H": "--host_rma_implementation",
    "-M": "--memory",
    "-u": "--unalign",
    "-I": "--per_iter_timing",
    "-K": "--per_iter_skip",
    "-U": "--tuning",
    # These are only in rccl-tests.
    "-Y": "--memory_type",
    "-O": "--out_of_place",
    "-q": "--delay_inout_place",
    "-F": "--cache_flush",
    "-E": "--rotating_tensor",
    "-Z": "--rccl_output_format",
    "-X": "--rccl_output_file",
    "-A": "--output_algo_proto_channels",
}
_LONG = {*_IGNORED.values(), "--memory_report", "--cumask"}


class BenchCommand(Command):
    """Takes those flags off the command line, and says so of each that asks for something."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(_without_ignored(args)))


def _without_ignored(arguments: Sequence[str]) -> Iterator[str]:
    rest = iter(arguments)
    for argument in rest:
        is_long = argument.startswith("--")
        flag, _, value = argument.partition("=") if is_long else (argument[:2], "", argument[2:])
        if flag not in (_LONG if is_long else _IGNORED):
            yield argument
        elif (value := value or next(rest, "")) != "0":
            print(f"hetccl: ignoring {flag} {value}, which has no meaning here", file=sys.stderr)
