"""torch 2.14's `_reconfigure`: a group gets new members, which name each other by handles."""

import secrets
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist

from hetccl.bootstrap.create import create_group
from hetccl.border.tcp import ports
from hetccl.core.group import Group, GroupOptions
from hetccl.core.process import this_process
from hetccl.engine.errors import PeerLostError, UsageError
from hetccl.torch_backend.collectives import Collectives
from hetccl.torch_backend.process_group import ProcessGroupHetccl
from hetccl.torch_backend.work import TorchWork


class _Handle(NamedTuple):
    """Names a process, and the store in which a group meets if that process is its first."""

    name: str
    ip: str
    port: int


class ReconfigurableProcessGroup(ProcessGroupHetccl):
    """What `enable_reconfigure=True` makes. It meets nobody until it is first reconfigured.

    The store that torch gave it is not used, since the process that serves that one may be lost.
    """

    supports_reconfigure = True

    def __init__(self, options: Any) -> None:
        self._place = options.group_rank, options.group_size
        self._timeout: timedelta = options.timeout
        super().__init__(options)
        process = this_process()
        address = process.connections.address
        ip = (address.endpoints or (address.local,))[0].ip
        listener = ports.listen(ip, "", process.settings.ports)
        self._handle = _Handle(secrets.token_hex(8), ip, listener.getsockname()[1])
        self._own_store = dist.TCPStore(
            ip, self._handle.port, None, True, self._timeout, False, False, listener.detach()
        )

    def _create_group(self, options: Any, device_index: int | None) -> Group:
        own_options = GroupOptions(self._timeout.total_seconds())
        alone = create_group(dist.HashStore(), "", 0, 1, own_options, device_index=device_index)
        alone.abort("it has no members yet; call torch.distributed._reconfigure first")
        return alone

    def getRank(self) -> int:
        return int(self._place[0])

    def getSize(self) -> int:
        return int(self._place[1])

    def get_reconfigure_handle(self) -> str:
        return msgspec.json.encode(self._handle).decode()

    def reconfigure(self, opts: Any) -> TorchWork:
        """Ends the old group's collectives, and returns once the new members have all met."""
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        own = self.get_reconfigure_handle()
        if handles.count(own) != 1:
            raise UsageError("the handles must hold this rank's own, once; exchange them again")
        rank, timeout = handles.index(own), opts.timeout or self._timeout
        self._collectives.abort()
        store = self._store_of(handles[0], timeout) if rank else self._own_store
        options = GroupOptions(timeout.total_seconds())
        self.core_group = create_group(store, str(opts.uuid), rank, len(handles), options)
        self._collectives = self._backend.collectives = Collectives(self.core_group)
        self._collectives.timeouts.set_default(self._timeout)
        self._place = rank, len(handles)
        return self._collectives.finished

    def _store_of(self, handle: str, timeout: timedelta) -> dist.Store:
        try:
            _, ip, port = msgspec.json.decode(handle, type=_Handle)
            return dist.TCPStore(ip, port, timeout=timeout)
        except msgspec.DecodeError as error:
            raise UsageError(
                "the first handle is not one of hetccl's; use it on all ranks"
            ) from error
        except dist.DistError as error:
            raise PeerLostError(f"the new group's first rank is out of reach: {error}") from error
