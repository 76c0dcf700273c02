"""Finds this rank's place in a job, from the variables that its launcher has set."""

import os
import zlib
from datetime import timedelta
from typing import NamedTuple

from hetccl import settings
from hetccl.bootstrap.rendezvous import Store
from hetccl.engine.errors import PeerLostError, UsageError
from hetccl.topology import hostlists


class _Launcher(NamedTuple):
    """A launcher's name, and the names of its variables."""

    name: str
    rank: str
    size: str
    local_size: str = ""


_SRUN = _Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_SBATCH = _Launcher("srun", "SLURM_PROCID", "SLURM_NTASKS")
# A launcher comes before any that it can run under, whose variables its ranks inherit.
_LAUNCHERS = (
    _Launcher("torchrun", "RANK", "WORLD_SIZE"),
    _Launcher(
        "mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    _Launcher("mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _SRUN,
)
# Each of these holds a rank. hetccl knows no size to go with it, or has found none.
_OTHER_RANKS = (
    *(launcher.rank for launcher in _LAUNCHERS if launcher is not _SRUN),
    "PMIX_RANK",
    "PMI_ID",
    "PALS_RANKID",
    "ALPS_APP_PE",
    "FLUX_TASK_RANK",
    "JSM_NAMESPACE_RANK",
    "MP_CHILD",
    "HOROVOD_RANK",
)
_VARIABLES_TO_SET = "RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"


def place() -> tuple[int, int] | None:
    """This process's rank and the job's size, if it is part of a job."""
    launcher = _launcher()
    rank = settings.integer(launcher.rank) if launcher else None
    if launcher in (None, _SRUN, _SBATCH):
        _refuse_unknown_launcher(rank)
    if launcher is None:
        return None
    size = settings.integer(launcher.size)
    assert rank is not None and size is not None
    if rank >= size:
        raise UsageError(
            f"{launcher.rank} is {rank}; set it below {launcher.size}, which is {size}"
        )
    return rank, size


def own_rank() -> int:
    """The rank that any launcher has given this process, even with no size to go with it, or 0."""
    ranks = (settings.integer(launcher.rank) for launcher in _LAUNCHERS)
    return next((rank for rank in ranks if rank is not None), 0)


def _launcher() -> _Launcher | None:
    launchers = list(_LAUNCHERS)
    if os.environ.get("MASTER_ADDR"):  # A batch script has these two as well, without being a rank.
        launchers.append(_SBATCH)
    for launcher in launchers:
        if None not in (settings.integer(launcher.rank), settings.integer(launcher.size)):
            return launcher
    return None


def _refuse_unknown_launcher(slurm_rank: int | None) -> None:
    """Its processes would each run alone, or share the rank of the task that started them."""
    for name in _OTHER_RANKS:
        value = os.environ.get(name, "").strip()
        if value and value != str(slurm_rank):
            raise UsageError(
                f"{name} is {value}, so a launcher has started this process, but hetccl cannot "
                f"tell the job's size; set {_VARIABLES_TO_SET}, or unset {name} to run alone"
            )


def place_among_others() -> tuple[int, int] | None:
    """Like `place`, but not for Slurm's interactive shell, which is a job of one task."""
    found = place()
    return found if found and (found[1] > 1 or "RANK" in os.environ) else None


def connect(timeout: float) -> tuple[Store, int, int]:
    """The job's store, which rank 0 serves unless torchrun does, with this rank and the size."""
    if (found := place()) is None:
        raise UsageError(
            "this process is not part of a job; start it with hetccl run, torchrun, srun or "
            f"mpirun, or set {_VARIABLES_TO_SET}"
        )
    from torch.distributed import DistError, TCPStore

    (rank, size), (host, port) = found, store_address()
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store_timeout = timedelta(seconds=min(max(timeout, 1), 24 * 3600))
        store = TCPStore(host, port, size, serves, store_timeout, False, multi_tenant=True)
    except DistError as error:
        raise PeerLostError(
            f"cannot {'serve' if serves else 'reach'} the store at {host}:{port}; check "
            f"MASTER_ADDR, MASTER_PORT and that rank 0 runs ({str(error).splitlines()[0]})"
        ) from error
    return store, rank, size


def store_address() -> tuple[str, int]:
    """MASTER_ADDR and MASTER_PORT. Where they are not set, what the launcher implies."""
    host, port = os.environ.get("MASTER_ADDR"), settings.integer("MASTER_PORT")
    launcher = _launcher()
    if launcher and launcher.local_size and not _is_srun_with_pmi():
        host = host or _first_mpi_host(launcher)
        port = port or _mpi_port()
    elif os.environ.get("SLURM_STEP_NODELIST", "").strip():
        job, step = (settings.integer(name) or 0 for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        host = host or _first_slurm_host()
        port = port or _port_for(job * 31 + step)
    if not host or not port or port > 65535:
        advice = "set MASTER_ADDR to rank 0's host, and MASTER_PORT to a free port there"
        if launcher and launcher.local_size:
            advice += f", and have {launcher.name} pass both on"
        raise UsageError(advice)
    return host, port


def _is_srun_with_pmi() -> bool:
    """`srun --mpi=pmi2` sets the rank and size that mpiexec does, but nothing else of its own."""
    own = (launcher.local_size for launcher in _LAUNCHERS if launcher.local_size)
    return "SLURM_STEP_NODELIST" in os.environ and not any(name in os.environ for name in own)


def _first_mpi_host(launcher: _Launcher) -> str:
    if settings.integer(launcher.local_size) == settings.integer(launcher.size):
        return "127.0.0.1"
    allocation = hostlists.expand(os.environ.get("SLURM_JOB_NODELIST", "").strip())
    return allocation[0] if allocation else ""  # mpirun fills it in order.


def _mpi_port() -> int | None:
    job = os.environ.get("PMIX_NAMESPACE") or os.environ.get("SLURM_JOB_ID")
    return _port_for(zlib.crc32(job.encode())) if job else None


def _first_slurm_host() -> str:
    """A heterogeneous step's list is sorted by name, but task 0 is in its first component."""
    step = hostlists.expand(os.environ["SLURM_STEP_NODELIST"].strip())
    for component in range(settings.integer("SLURM_HET_SIZE") or 0):
        # Outside an allocation, srun sets only the older of the two names.
        names = (f"SLURM_JOB_NODELIST_{word}_GROUP_{component}" for word in ("HET", "PACK"))
        nodes = next(filter(None, map(os.environ.get, names)), "")
        if in_step := [node for node in hostlists.expand(nodes) if node in step]:
            return in_step[0]
    return step[0]


def _port_for(job: int) -> int:
    return 20000 + job % 10000
