"""Answers requests for this process's record, and gets a verdict for a group that has timed out.

The request for a verdict travels up a tree, so that a single rank judges. That rank follows who
waits for whom through a bounded number of records, and its verdict travels down a tree again. No
rank raises before it has passed the verdict on, since a launcher ends the job when the first one
exits.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from hetccl.border import messages
from hetccl.border.address import PeerAddress
from hetccl.border.handshake import Role
from hetccl.border.listener import Listener
from hetccl.diagnosis import formats, rpc
from hetccl.diagnosis.analysis.evidence import Verdict
from hetccl.diagnosis.analysis.rules import judge
from hetccl.diagnosis.flight_recorder import FlightRecorder
from hetccl.diagnosis.group_recorder import GroupRecorder
from hetccl.diagnosis.records import Peer, Record, Silence
from hetccl.diagnosis.rpc import NoAnswer, RpcClient
from hetccl.engine.errors import DeadlineError, HetcclError
from hetccl.engine.failures import explain

_Result = TypeVar("_Result")
_FAN_OUT = 16
_MAX_RECORDS = 64  # The rank that judges collects no more than this many.
_COLLECT_SECONDS = 3.0
_VERDICT_SECONDS = 10.0


def judges_for(rank: int) -> list[int]:
    """Return the ranks that a rank asks for a verdict, in turn. If none answers, it judges.

    They are its ancestors in the tree, and then rank 1, in case rank 0 does not answer.
    """
    candidates = []
    ancestor = rank
    while ancestor > 0:
        ancestor = (ancestor - 1) // _FAN_OUT
        candidates.append(ancestor)
    if rank > 1 and 1 not in candidates:
        candidates.append(1)
    return candidates


def _with_verdict(error: HetcclError, verdict: Verdict | None) -> HetcclError:
    return DeadlineError(f"{error}\n{verdict}") if verdict else error


class _Diagnosis:
    """This rank's progress in getting the verdict on one group's timeout."""

    def __init__(self) -> None:
        self.deadline = time.monotonic() + _VERDICT_SECONDS
        self.verdict: Verdict | None = None
        self.has_started = False
        self.passed_on = asyncio.Event()


class HangDiagnosis:
    """Adds a verdict to this process's timeouts, and serves the other ranks' diagnosis requests."""

    def __init__(self, recorder: FlightRecorder, listener: Listener, token: str) -> None:
        self._recorder = recorder
        self._listener = listener
        self._rpc_client = RpcClient(listener.process_id, token)
        self._diagnoses: WeakKeyDictionary[GroupRecorder, _Diagnosis] = WeakKeyDictionary()
        self._reported: WeakKeyDictionary[GroupRecorder, Verdict | None] = WeakKeyDictionary()
        """The verdict that each failed group's first error had, which its later errors repeat."""
        self._tasks: set[asyncio.Task[None]] = set()
        listener.services[Role.DIAGNOSIS] = self._answer

    def error(self, group: GroupRecorder) -> HetcclError:
        """Return the error of a group that has failed.

        Only the first call for a group waits, for a verdict and for the record to be written.
        """
        failure = group.native.failure()
        assert failure is not None
        error = explain(failure, group.names)
        if group not in self._reported:
            is_timeout = isinstance(error, DeadlineError)
            verdict = self._run(self._await_verdict(group)) if is_timeout else None
            self._save_record()
            self._reported[group] = verdict
        return _with_verdict(error, self._reported[group])

    def creation_error(self, error: DeadlineError) -> HetcclError:
        """Add a verdict to a timeout in creating a group.

        There is no group to agree in yet, so each rank asks the first rank that it missed.
        """
        recorder = self._recorder
        creation = recorder.creation
        if creation is None:
            return error
        recorder.creation = creation._replace(timed_out=True)
        self._save_record()
        first_missing = recorder.find(creation.missing[0].process_id) if creation.missing else None
        if first_missing is None:
            return error
        answers = self._run(self._rpc_client.records([first_missing]))
        if not answers:
            return error
        return _with_verdict(error, judge([recorder.record(), *answers]))

    def _run(self, work: Coroutine[Any, Any, _Result]) -> _Result | None:
        """Run a coroutine on the listener's thread. The result is `None` if it takes too long."""
        try:
            return self._listener.run(work).result(_VERDICT_SECONDS + 1)
        except TimeoutError:
            return None

    def _save_record(self) -> None:
        if self._recorder.dump_writer:
            self._recorder.dump_writer.save()

    async def _await_verdict(self, group: GroupRecorder) -> Verdict | None:
        diagnosis = self._start(group, self._listener.process_id)
        with contextlib.suppress(TimeoutError):
            seconds = diagnosis.deadline - time.monotonic()
            await asyncio.wait_for(diagnosis.passed_on.wait(), seconds)
        return diagnosis.verdict

    def _start(self, group: GroupRecorder, reporter: int) -> _Diagnosis:
        """Start a group's diagnosis, once. `reporter` is the id of the process that timed out."""
        diagnosis = self._diagnoses.setdefault(group, _Diagnosis())
        if not diagnosis.has_started and not diagnosis.verdict:
            diagnosis.has_started = True
            self._spawn(self._get_verdict(group, diagnosis, reporter))
        return diagnosis

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, sock: socket.socket, process_id: int, _: int) -> None:
        """Serve a request: `record`, `judge` (ask for a verdict) or `tell` (deliver one)."""
        request = await messages.receive(sock, rpc.FRAMING)
        if request["ask"] == "record":
            await messages.send(sock, self._recorder.record(), rpc.FRAMING)
            return
        groups = self._recorder.group_recorders()
        group = next((each for each in groups if each.name == request["group"]), None)
        known_verdict = None
        if group and request["ask"] == "judge":
            known_verdict = self._start(group, int(request["witness"])).verdict
        elif group:
            verdict = formats.parse(Verdict, request["verdict"])
            skip = list(request["skip"])
            start, stop = request["ranks"]
            ranks = range(len(group.peer_infos))[start:stop]
            self._spawn(self._conclude(group, verdict, ranks, skip))
        await messages.send(sock, {"agreed": bool(group), "verdict": known_verdict}, rpc.FRAMING)

    async def _ask(self, group: GroupRecorder, rank: int, ask: str, **arguments: object) -> Any:
        """Return a rank's answer, or `None` if it gives none or does not know the group."""
        request = {"ask": ask, "group": group.name, **arguments}
        try:
            answer = await self._rpc_client.ask(group.peer_infos[rank].address, request)
        except NoAnswer:
            return None
        return answer if answer["agreed"] else None

    async def _get_verdict(
        self, group: GroupRecorder, diagnosis: _Diagnosis, reporter: int
    ) -> None:
        """Get the verdict from a rank further up the tree, or else judge here.

        A rank that has agreed is asked again now and then, since it may exit before it has judged.
        """
        for rank in judges_for(group.rank):
            while answer := await self._ask(group, rank, "judge", witness=reporter):
                if answer["verdict"]:
                    verdict = formats.parse(Verdict, answer["verdict"])
                    await self._conclude(group, verdict, ranks=range(0), skip=())
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(diagnosis.passed_on.wait(), rpc.ANSWER_SECONDS)
                if diagnosis.verdict or time.monotonic() > diagnosis.deadline:
                    return
            if diagnosis.verdict:
                return
        answers = await self._collect_records(group, reporter)
        verdict = judge(answers, focus=group.name)
        silent = [answer.peer.process_id for answer in answers if isinstance(answer, Silence)]
        all_ranks = range(len(group.peer_infos))
        await self._conclude(group, verdict, all_ranks, skip=[self._listener.process_id, *silent])

    async def _collect_records(self, group: GroupRecorder, reporter: int) -> list[Record | Silence]:
        """Get the records of the awaited ranks, and then of other members while there is room."""
        recorder = self._recorder
        deadline = time.monotonic() + _COLLECT_SECONDS
        members = {
            info.address.process_id: (recorder.peer_of(info, rank), info.address)
            for rank, info in enumerate(group.peer_infos)
        }
        candidates = [reporter, *members]
        answers: dict[int, Record | Silence] = {}
        latest: list[Record | Silence] = [recorder.record()]
        while latest:
            answers |= {answer.peer.process_id: answer for answer in latest}
            if time.monotonic() >= deadline:
                break
            candidates = _named_processes(latest) + candidates
            unasked: list[tuple[Peer, PeerAddress]] = []
            for process_id in dict.fromkeys(candidates):
                known = members.get(process_id) or recorder.find(process_id)
                if known and process_id not in answers:
                    unasked.append(known)
            room = min(_FAN_OUT, _MAX_RECORDS - len(answers))
            latest = await self._rpc_client.records(unasked[:room])
        return list(answers.values())

    async def _conclude(
        self, group: GroupRecorder, verdict: Verdict, ranks: range, skip: Sequence[int]
    ) -> None:
        """Keep a verdict, and pass it on to `ranks`, except to the process ids in `skip`."""
        diagnosis = self._diagnoses.setdefault(group, _Diagnosis())
        diagnosis.verdict = diagnosis.verdict or verdict
        if self._recorder.dump_writer:
            self._recorder.dump_writer.save(seconds=0)
        await self._broadcast(group, verdict, ranks, skip)
        diagnosis.passed_on.set()

    async def _broadcast(
        self, group: GroupRecorder, verdict: Verdict, ranks: range, skip: Sequence[int]
    ) -> None:
        """Split the ranks into subtrees, and send the verdict to the first rank of each.

        That rank passes it on to the rest of its subtree. If it cannot, this rank does.
        """

        async def send_to(subtree: range) -> None:
            root = subtree[0]
            rest = subtree[1:]
            if group.peer_infos[root].address.process_id not in skip:
                bounds = (rest.start, rest.stop)
                if await self._ask(group, root, "tell", skip=skip, verdict=verdict, ranks=bounds):
                    return
            await self._broadcast(group, verdict, rest, skip)

        size = len(ranks) // _FAN_OUT + 1
        subtrees = [ranks[start : start + size] for start in range(0, len(ranks), size)]
        await asyncio.gather(*map(send_to, subtrees))


def _named_processes(answers: Sequence[Record | Silence]) -> list[int]:
    """Return the ids of the processes that these records wait for or blame."""
    groups = (group for answer in answers if isinstance(answer, Record) for group in answer.groups)
    return [peer.process_id for group in groups for _, peer in group.peers]
