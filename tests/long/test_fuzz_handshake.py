"""Whatever comes over a connection, the process drops it, leaks nothing, and still answers.

Its listener is handed one end of a socket pair. Half of what the other end says is nearly right.
"""

import asyncio
import contextlib
import gc
import json
import logging
import os
import socket
import struct
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.jobs import patch, run, until

from hetccl.border import handshake, messages, streams
from hetccl.border.handshake import Role
from hetccl.communicator import group_of
from hetccl.core.process import this_process
from hetccl.diagnosis import rpc

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 1000))
PEER, ATTEMPT, NEXT_ATTEMPT = 7, 1024, 2048
RAIL, INFO = ["tcp", "lo", "lo", 1.0], ["mlx5_0", 100.0, "Ethernet", 0, "::1", 4096, False, False]
SETUP = {"route": ["shared memory", "", ""], "host": "there", "counts": [2], "rails": [RAIL]}
SETUP["checksums"] = False
VERDICT = {"finding": "died", "ranks": [0], "summary": "", "evidence": [""]}
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)
NOISE = st.binary() | st.just(b"[" * 60_000)


@st.composite
def spoiled(draw, value):
    """With one part replaced, dropped or repeated, or as it is."""
    how = draw(st.sampled_from(["keep", "replace", "drop", "repeat", *["enter"] * 4]))
    if how == "keep":
        return value
    if how == "replace" or not isinstance(value, list | dict) or not value:
        return draw(ANYTHING)
    value = value.copy()
    at = draw(st.sampled_from([*value] if isinstance(value, dict) else range(len(value))))
    if how == "drop":
        del value[at]
    elif how == "repeat" and isinstance(value, list):
        value.append(value[at])
    else:
        value[at] = draw(spoiled(value[at]))
    return value


def near(*valid):
    texts = st.one_of(*map(spoiled, valid)).map(lambda value: json.dumps(value).encode())
    return st.one_of(texts, texts.map(bytes), NOISE)


class Caller:
    def __init__(self, job):
        self.comm, self.process, self.errors = job.comm(), this_process(), []
        self.listener = self.process.connections.listener
        self.listener._loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self.memories = streams._make_memories(2)

    def connect(self):
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.listener._accept(SimpleNamespace(accept=lambda: (theirs, None)))
        return ours

    async def call(self, role, attempt_id=ATTEMPT):
        sock, key = self.connect(), self.listener._key
        await handshake.dial(sock, key, PEER, self.listener.process_id, role, attempt_id)
        return sock

    async def say(self, role, texts, attempt_id=ATTEMPT):
        """Gives the connections, after all that a dialler does to have them taken."""
        first, length = await self.call(role, attempt_id), "<I" if role is Role.DIAGNOSIS else "<H"
        socks = [first]
        with contextlib.suppress(OSError):
            for at, text in enumerate(texts):
                if at == (role is Role.RECONNECT):
                    socks.append(await self.call(Role.STRIPE, attempt_id + 1))
                first.sendall(struct.pack(length, len(text)) + text)
            socket.send_fds(first, [b"!"], self.memories)
        return socks

    async def hang_up(self, *socks):
        """Once the listener has read all that there is, and passed on any verdict."""
        for sock in socks:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_WR)
        while self.listener._handlers or self.process.hang_diagnosis._tasks:
            await asyncio.sleep(0)
        assert self.process.engine.connected(PEER) <= (
            PEER in self.process.connections.links.monitors
        )
        for sock in socks:
            sock.close()
        for monitor in self.process.connections.links.monitors.values():
            monitor.reports()

    async def link(self):
        socks = await self.say(Role.CONTROL, [json.dumps(SETUP).encode()])
        while PEER not in self.process.connections.links.monitors:
            await asyncio.sleep(0)
        return socks

    def check(self, strategy, behave):
        @settings(
            max_examples=EXAMPLES,
            deadline=None,
            derandomize=True,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(strategy)
        def example(drawn):
            self.errors.clear()
            self.listener.run(behave(drawn)).result(30)
            until(lambda: not self.process.engine.attached(PEER) and not links.monitors)
            gc.collect()
            assert not self.errors, self.errors
            assert psutil.Process().num_fds() <= descriptors

        links, descriptors = self.process.connections.links, psutil.Process().num_fds()
        gc.freeze()
        example()
        self.listener.run(self.still_answers()).result(30)

    async def still_answers(self):
        with await self.call(Role.DIAGNOSIS) as sock:
            await messages.send(sock, {"ask": "record"}, rpc.FRAMING)
            record = await messages.receive(sock, rpc.FRAMING)
            assert record["peer"]["node"] == self.listener.process_id


def an_unauthenticated_peer(caller):
    hello = handshake._HELLO.pack(
        b"hetccl", handshake.PROTOCOL, PEER, caller.listener.process_id, bytes(16)
    )

    async def behave(data):
        (sock := caller.connect()).send(data)
        while caller.listener._handlers and len(data) >= len(hello) + 41:
            await asyncio.sleep(0)
        with contextlib.suppress(OSError):
            assert len(sock.recv(100)) in (0, 16, 48)  # A nonce and a proof, but never the welcome.
        await caller.hang_up(sock)

    starts = st.sampled_from([hello[:at] for at in (0, 8, 24, 40)])
    caller.check(st.builds(bytes.__add__, starts, st.binary() | st.binary(min_size=81)), behave)


def _speaks(caller, role, *conversation):
    async def behave(texts):
        linked = await caller.link() if role is Role.RECONNECT else []
        await caller.hang_up(*await caller.say(role, texts, NEXT_ATTEMPT if linked else ATTEMPT))
        await caller.hang_up(*linked)

    caller.check(st.one_of(*conversation), behave)


def a_link(caller):
    ports = near({"ports": [["mlx5_0", INFO]]})
    _speaks(caller, Role.CONTROL, st.tuples(near(SETUP)), st.tuples(ports, near(SETUP)))


def a_reconnect(caller):
    asked = near([ATTEMPT, 0, 2, RAIL], [ATTEMPT, 1, 2, RAIL])
    _speaks(caller, Role.RECONNECT, st.tuples(asked, st.just(b"null")))


def a_probe(caller):
    _speaks(caller, Role.PROBE, st.tuples(near(["mlx5_0", INFO, [1, 2]])))


def a_question(caller):
    group = {"group": group_of(caller.comm).recorder.name}
    judge = {"ask": "judge", **group, "witness": PEER}
    tell = {
        "ask": "tell",
        **group,
        "verdict": VERDICT,
        "ranks": [0, 1],
        "skip": [caller.listener.process_id],
    }
    _speaks(caller, Role.DIAGNOSIS, st.tuples(near({"ask": "record"}, judge, tell)))


def a_note(caller):
    """A bad one must not cost another peer's, which the engine hands over with it."""
    links, heard = caller.process.connections.links, []
    links.note_handlers[1] = lambda *note: heard.append(note)

    async def behave(text):
        news = [(PEER, text[:3]), (PEER, text[3:] + b"\n"), (PEER + 1, b'[1, "good"]\n')]
        patch(links, "_engine", SimpleNamespace(take_notes=lambda: news))
        links._on_engine_events()
        assert heard.pop() == (PEER + 1, "good")

    caller.check(near([1, [0, []]], [-1, [5, PEER, []]]), behave)


def _fuzz(job, talker):
    logging.disable()
    talker(Caller(job))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "talker", [an_unauthenticated_peer, a_link, a_reconnect, a_probe, a_question, a_note]
)
def test_handshake(talker):
    run("cpu:1", _fuzz, talker, deadline=1800)
