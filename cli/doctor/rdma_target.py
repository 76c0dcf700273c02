"""The receiving end of an RDMA rail's test.

Where pyverbs is installed it makes this end, so that code other than hetccl's checks the writes.
"""

import importlib
import importlib.util
import ipaddress
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

from hetccl.border.rdma.hcas import INFINIBAND
from hetccl.border.rdma.ports import PortInfo, RdmaPort, verbs, whole_pages

NBYTES = 1 << 20


class WriteTarget(NamedTuple):
    """A connected queue pair, and the memory that its peer may write to."""

    name: Sequence[int]
    """The queue pair's number and first packet sequence number."""
    address: int
    key: int
    checked_by: str
    """The library that made this end: "pyverbs" or "hetccl"."""
    read: Callable[[], bytes]
    """Returns the memory's contents. A reference to it keeps the connection open."""


class RegisteredBuffer:
    """Registered memory and a queue pair on a port, separate from those that a job would use."""

    def __init__(self, port: RdmaPort, data: bytes) -> None:
        self._memory = whole_pages(len(data))
        self._memory.data[:] = data
        self.address = self._memory.ctypes.data
        own_port = RdmaPort(port.hca, port.config)
        own_port.expose_host(self.address, len(data), writable=True)
        self.pair = verbs().Probe(own_port.native)

    def read(self) -> bytes:
        return self._memory.tobytes()


def make_target(
    pyverbs: SimpleNamespace | None, port: RdmaPort, peer: PortInfo, name: Sequence[int]
) -> WriteTarget:
    if pyverbs is None:
        buffer = RegisteredBuffer(port, bytes(NBYTES))
        buffer.pair.connect(port.path_to(peer), name)
        return WriteTarget(
            name=buffer.pair.name,
            address=buffer.address,
            key=buffer.pair.admit(buffer.address, NBYTES),
            checked_by="hetccl",
            read=buffer.read,
        )
    try:
        return _make_pyverbs_target(pyverbs, port, peer, name)
    except pyverbs.PyverbsError as error:
        raise OSError(f"pyverbs: {error}") from error


def import_pyverbs() -> SimpleNamespace | None:
    """Returns the names of all pyverbs' modules in one namespace, or None if it is missing."""
    modules = ["addr", "cq", "device", "mr", "pd", "pyverbs_error", "qp", "wr"]
    names: dict[str, object] = {}
    try:
        is_new = importlib.util.find_spec("pyverbs.libibverbs_enums")
        for module in [*modules, "libibverbs_enums" if is_new else "enums"]:
            names |= vars(importlib.import_module(f"pyverbs.{module}"))
    except ImportError:
        return None
    return SimpleNamespace(**names)


def _make_pyverbs_target(
    v: SimpleNamespace, port: RdmaPort, peer: PortInfo, name: Sequence[int]
) -> WriteTarget:
    number = port.hca.number
    writes = verbs().MAX_WRITES
    context = v.Context(name=port.hca.device)
    domain = v.PD(context)
    queue = v.CQ(context, 2 * writes)
    access = v.IBV_ACCESS_LOCAL_WRITE | v.IBV_ACCESS_REMOTE_WRITE
    memory = v.MR(domain, NBYTES, access)
    wanted = v.QPInitAttr(v.IBV_QPT_RC, scq=queue, rcq=queue, cap=v.QPCap(max_recv_wr=writes))
    pair = v.QP(domain, wanted)
    attributes = v.QPAttr(port_num=number)
    gid = v.GID(ipaddress.IPv6Address(bytes.fromhex(peer.gid)).exploded)
    route = v.GlobalRoute(dgid=gid, sgid_index=port.gid.slot, hop_limit=255)
    by_gid = peer.layer != INFINIBAND or port.native.needs_gid
    attributes.ah_attr = v.AHAttr(dlid=peer.lid, port_num=number, is_global=int(by_gid), gr=route)
    attributes.path_mtu = min(context.query_port(number).active_mtu, (peer.mtu // 256).bit_length())
    attributes.dest_qp_num, attributes.rq_psn = name
    attributes.qp_access_flags = access
    attributes.pkey_index = port.config.pkey_index
    pair.to_rtr(attributes)
    for _ in range(writes):
        pair.post_recv(v.RecvWR(0, 1, [v.SGE(memory.buf, 0, memory.lkey)]))

    def read(keep_alive: object = (context, domain, queue, pair)) -> bytes:
        return bytes(memory.read(NBYTES, 0))

    return WriteTarget(
        name=(pair.qp_num, 0), address=memory.buf, key=memory.rkey, checked_by="pyverbs", read=read
    )
