"""`hetccl run`."""

import os
import secrets
import shlex
import signal
import socket
from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from hetccl import settings
from hetccl.cli import rank_layout
from hetccl.engine.errors import UsageError

if TYPE_CHECKING:
    from hetccl.cli.run.failures import Failure
    from hetccl.cli.run.launcher import Job, Launcher, Script

CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # All that follows the script is its own.
_COMMANDS = ("doctor", "bench", "selftest")
_ELASTIC_RESTARTS = 5
_MAX_ARGUMENT_BYTES = 64 << 10
_PASSED_ON = ("HETCCL_", "NCCL_", "RCCL_", "HCCL_")
_NOT_PASSED_ON = ("_HOSTID", "_LIBRARY")  # These are each host's own.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_HOSTFILE_HELP = "A hostfile, a cluster description, or - for `hetccl place`'s output. Repeatable."
_HOSTS_HELP = "Hosts, such as a,b or gpu[1-4]. With --hostfile, it chooses among that file's."
_VENDORS_HELP = "Run on this host instead, as in nvidia:2,amd:2. An absent vendor is emulated."
_PYTHON_HELP = (
    "PATH for all hosts, or HOSTS=PATH or VENDOR=PATH. Repeatable. By default this Python's path "
    "where a host has it, and otherwise python3."
)
_ENV_HELP = "NAME=VALUE, or NAME for its value here. HETCCL_* and NCCL_* are always passed on."
_RESTARTS_HELP = (
    "How often the job may restart. With --elastic, how often each rank may. [default: 0, or 5]"
)
_ELASTIC_HELP = "For a script that uses hetccl.replicate: restart only the ranks that fail."
_REPLICA_HELP = "With --elastic: what restarts as one. Use host for a sharded model."
_SILENCE_HELP = "Seconds without a heartbeat after which a host counts as lost."


class Replica(StrEnum):
    RANK = "rank"
    HOST = "host"


class _Interrupted(BaseException):
    """A signal has asked the launcher to end the job."""


def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A script, doctor, bench or selftest.")],
    arguments: Annotated[list[str] | None, Argument(help="The script's arguments.")] = None,
    hostfile: Annotated[list[str] | None, Option(metavar="FILE", help=_HOSTFILE_HELP)] = None,
    hosts: Annotated[str | None, Option(help=_HOSTS_HELP)] = None,
    vendors: Annotated[str | None, Option(help=_VENDORS_HELP)] = None,
    emulate: Annotated[
        bool | None, Option("--emulate/--no-emulate", help="Always or never emulate the devices.")
    ] = None,
    python: Annotated[list[str] | None, Option(metavar="PATH", help=_PYTHON_HELP)] = None,
    env: Annotated[list[str] | None, Option("-x", "--env", help=_ENV_HELP)] = None,
    workdir: Annotated[str | None, Option(help="The ranks' folder. By default this one.")] = None,
    module: Annotated[bool, Option("-m", "--module", help="SCRIPT is a module.")] = False,
    no_python: Annotated[bool, Option("--no-python", help="SCRIPT is any program.")] = False,
    max_restarts: Annotated[int | None, Option(min=0, help=_RESTARTS_HELP)] = None,
    elastic: Annotated[bool, Option("--elastic", help=_ELASTIC_HELP)] = False,
    replica: Annotated[Replica, Option(metavar="rank|host", help=_REPLICA_HELP)] = Replica.RANK,
    store: Annotated[str | None, Option(help="With --elastic: use this store's URL.")] = None,
    ssh: Annotated[str, Option(envvar="HETCCL_SSH", help="The ssh command and options.")] = "ssh",
    silence: Annotated[int, Option(min=2, max=86400, help=_SILENCE_HELP)] = 30,
    grace: Annotated[
        int, Option(min=0, max=86400, help="Seconds that ranks have from SIGTERM to SIGKILL.")
    ] = 10,
    label: Annotated[bool, Option(help="Put the rank and host before each line.")] = True,
) -> None:
    """Start a script on every device of the listed hosts, or of this one.

    In the script, "nccl", "hccl" and an unnamed backend mean hetccl. Options go before SCRIPT.
    """
    from hetccl.cli.run.checks import RankChoice
    from hetccl.cli.run.hosts import JobHost, read_hosts, with_pythons
    from hetccl.cli.run.launcher import Job
    from hetccl.cli.run.output import STDERR, STDOUT

    is_local = not hostfile and hosts is None
    if vendors is not None and not is_local:
        raise UsageError("--vendors runs on this host; for others, put vendor= in the hostfile")
    if not elastic and (store or replica is Replica.HOST):
        raise UsageError("--store and --replica are for elastic jobs; add --elastic")
    if is_local:
        job_hosts = with_pythons([JobHost(socket.gethostname())], python or ())
        requests = [] if vendors is None else rank_layout.parse_vendors(vendors)
    else:
        job_hosts, requests = read_hosts(hostfile or (), hosts, python or ()), None
    if emulate is None and settings.flag("HETCCL_EMULATE"):
        emulate = True
    if max_restarts is None:
        max_restarts = _ELASTIC_RESTARTS if elastic else 0
    is_command = script in _COMMANDS and not (module or no_python or os.path.isfile(script))
    if is_command and elastic:
        raise UsageError(f"{script} runs as a fixed job; drop --elastic")
    job = Job(
        hosts=job_hosts,
        ranks=RankChoice(requests, emulate, settings.named_vendor()),
        script=_script(script, arguments or [], is_command, module, no_python),
        folder=workdir or os.getcwd(),
        environment=_environment(env or (), is_local),
        ssh=_split(ssh),
        silence=silence,
        grace=grace,
        max_restarts=max_restarts,
    )
    labelled = (STDERR,) if is_command else (STDOUT, STDERR)  # Programs read those two's output.
    raise typer.Exit(_launch(job, labelled if label else (), elastic, store, replica))


def _script(
    name: str, arguments: list[str], is_command: bool, module: bool, no_python: bool
) -> "Script":
    from hetccl.cli.run.launcher import Script

    if module and no_python:
        raise UsageError("a module needs Python; drop -m or --no-python")
    if len(ascii(arguments)) > _MAX_ARGUMENT_BYTES:
        raise UsageError(f"the arguments pass {_MAX_ARGUMENT_BYTES >> 10} KiB; put them in a file")
    if is_command:
        return Script("hetccl.cli", "module", [name, *arguments])
    return Script(name, "module" if module else "program" if no_python else "file", arguments)


def _environment(named: Sequence[str], is_local: bool) -> dict[str, str]:
    found = {"HETCCL_REPLACE_NCCL": "1"}
    if is_local:
        found |= {f"{library}_SOCKET_IFNAME": "lo" for library in ("HETCCL", "GLOO", "NCCL")}
    for name, value in os.environ.items():
        if name in found or (name.startswith(_PASSED_ON) and not name.endswith(_NOT_PASSED_ON)):
            found[name] = value
    for text in named:
        name, equals, value = text.partition("=")
        if not name or not (equals or name in os.environ):
            raise UsageError(f"--env {text!r} names no variable that is set; write NAME=VALUE")
        found[name] = value if equals else os.environ[name]
    found["HETCCL_TOKEN"] = found.get("HETCCL_TOKEN", "").strip() or secrets.token_hex(16)
    return found


def _split(ssh: str) -> list[str]:
    try:
        return shlex.split(ssh) or ["ssh"]
    except ValueError as error:
        raise UsageError(f"cannot read --ssh {ssh!r} ({error}); quote it as for a shell") from None


def _launch(
    job: "Job", labelled: tuple[int, ...], elastic: bool, store: str | None, replica: Replica
) -> int:
    """Returns the exit status. Whatever happens, the hosts have ended their ranks by then."""
    from hetccl.cli.run.launcher import Launcher
    from hetccl.cli.run.output import Output
    from hetccl.engine.exhaustion import raise_descriptor_limit

    is_closing = False

    def on_closed() -> None:
        if not is_closing:
            os.kill(os.getpid(), signal.SIGHUP)

    def on_signal(number: int, _: object) -> None:
        nonlocal is_closing
        if not is_closing:
            is_closing = True
            raise _Interrupted(number)
        if number == signal.SIGINT:
            launcher.kill()

    raise_descriptor_limit()  # Each host takes three.
    output = Output(labelled, on_closed)
    launcher = Launcher(job, output)
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup
            signal.signal(number, on_signal)
    try:
        try:
            failure = _supervise(launcher, elastic, store, replica)
        finally:
            is_closing = True
    except _Interrupted as interruption:
        output.say_if_read(f"stopping the job, within {job.grace} s; Ctrl-C again kills it now")
        launcher.stop()
        return 128 + int(interruption.args[0])
    finally:
        launcher.close()
    if failure:
        output.say(str(failure))
    return failure.exit_status if failure else 0


def _supervise(
    launcher: "Launcher", elastic: bool, store: str | None, replica: Replica
) -> "Failure | None":
    from hetccl.cli.run.elastic_job import ElasticJob
    from hetccl.cli.run.fixed_job import run_fixed

    if elastic:
        return ElasticJob(launcher, store, by_host=replica is Replica.HOST).run()
    return run_fixed(launcher)
