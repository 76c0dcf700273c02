"""An engine whose peer is this test, with a queue pair of its own, writing where it likes."""

import socket
import struct

import pytest
from support.jobs import run
from support.links import MIB, SECONDS, End, finish

from hetccl.border.rdma.ports import verbs
from hetccl.engine._native import Cause

pytestmark = pytest.mark.rdma

FRAME = struct.Struct("<II9QII")  # As in test_wire.py.
OFFER, GRANT, ACK, RECEIPT, FAILURE, RENEW = 1, 2, 4, 7, 15, 17
# Generation; working rails; pairs a rail; the data pairs out, and in; the control pairs.
RENEWAL = struct.Struct("<Q2I256I256I64I")
GRANTED = struct.Struct("<3Q2I64I")  # Generation, offset, address, bytes, slot, keys.
GROUP, PEER, NBYTES, DIGEST = 7, 1, 5000, 0xCBF29CE484222325


class Peer:
    def __init__(self):
        self.end, own = (End("rdma", True, MIB, HETCCL_IB_HCA="rxe0") for _ in range(2))
        self.src, self.dst = own.filled(NBYTES), self.end.room(NBYTES)
        self.side = self.end.group(GROUP, 0, [self.end.process_id, PEER])
        port = own.rdma.ports["rxe0:1"]
        self.control, theirs = socket.socketpair()
        self.control.settimeout(SECONDS)
        theirs.setblocking(False)
        transport = self.end.rdma.transport_over([("rxe0:1", port.info)])
        self.stripe, unused = socket.socketpair()
        unused.setblocking(False)
        control, stripe = ((sock.detach(), -1, False) for sock in (theirs, unused))
        self.end.engine.attach(PEER, [(control, None, [stripe])], transport)
        self.port, self.position = port, 0
        self.connect()
        self.receiving = self.offer(self.side, GROUP, self.dst)

    def connect(self):
        """Returns the generation."""
        self.pair, port = verbs().Probe(self.port.native), self.port
        generation, _, _, *names = RENEWAL.unpack(self.expect(RENEW))
        self.pair.connect(port.path_to(port.info, timeout=14, retries=2), names[256:258])
        data_pairs = [*self.pair.name, *[0] * 254]
        renewal = RENEWAL.pack(generation, 1, 1, *data_pairs, *data_pairs, *data_pairs[:64])
        self.say(RENEW, GROUP, renewal)
        return generation

    def offer(self, side, group, dst):
        receiving = side.recv(dst)
        self.say(OFFER, group)
        self.await_grant()
        return receiving

    def await_grant(self):
        _, _, self.address, _, _, self.key, *_ = GRANTED.unpack(self.expect(GRANT))

    def say(self, kind, group, payload=b""):
        fields = (group, 0, 1 << 63, 0, DIGEST, NBYTES, NBYTES, self.position, 0, 0, 0)
        self.control.sendall(frame := FRAME.pack(kind, len(payload), *fields) + payload)
        self.position += len(frame)

    def expect(self, kind):
        """This peer never says what it has received, so all frames stay on the socket."""
        found = RECEIPT
        while found == RECEIPT:
            found, length, *_ = FRAME.unpack(self.control.recv(FRAME.size))
        assert found == kind
        return self.control.recv(length) if length else b""

    def write(self, nbytes):
        self.pair.write(self.src.ctypes.data, nbytes, self.address, self.key, 1, SECONDS)


def _borrowed(job):
    peer = Peer()
    port = peer.end.rdma.ports["rxe0:1"]
    intruder, other_link = verbs().Probe(peer.port.native), verbs().Probe(port.native)
    for pair, far in ((intruder, other_link), (other_link, intruder)):
        pair.connect(port.path_to(port.info), far.name)
    with pytest.raises(OSError, match="remote access error"):
        intruder.write(peer.src.ctypes.data, NBYTES, peer.address, peer.key, 1, SECONDS)
    assert not peer.end.memory.any()
    peer.write(NBYTES)
    finish(peer.receiving)


# That a write stays inside its window cannot be tested: Soft-RoCE checks only the region's bounds.
def test_a_grant_is_of_no_use_to_another_peer():
    run("cpu:1", _borrowed)


def _late(job):
    peer = Peer()
    peer.write(NBYTES)
    peer.expect(ACK)
    finish(peer.receiving)
    assert (peer.dst == peer.src).all()
    peer.dst[:] = 0
    with pytest.raises(OSError, match="remote access error"):
        peer.write(NBYTES)
    assert not peer.end.memory.any()


def test_a_buffer_is_shut_before_it_is_read():
    run("cpu:1", _late)


def _after_failure(job):
    peer = Peer()
    old_pair, old_grant = peer.pair, (peer.address, peer.key)
    other = peer.end.group(GROUP + 1, 0, [peer.end.process_id, PEER])
    receiving = peer.offer(other, GROUP + 1, dst := peer.end.room(NBYTES))
    peer.side.native.fail(Cause.aborted, "")
    assert peer.connect() == 1
    with pytest.raises(OSError, match="retry counter exceeded"):
        old_pair.write(peer.src.ctypes.data, NBYTES, *old_grant, 1, SECONDS)
    assert not peer.end.memory.any()
    peer.expect(FAILURE)
    peer.await_grant()
    peer.write(NBYTES)
    finish(receiving)
    assert (dst == peer.src).all() and not peer.dst.any()


def test_a_failure_voids_its_groups_grants_and_the_others_are_granted_again():
    run("cpu:1", _after_failure)
