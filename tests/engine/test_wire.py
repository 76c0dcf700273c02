"""An engine whose peer is this test, writing frames by hand."""

import fcntl
import secrets
import select
import socket
import struct
import termios

import numpy as np
import pytest
from support.jobs import until

from hetccl.engine import _native
from hetccl.engine.schedule import Region, Space

# Type, payload, group, epoch, sequence, tag, digest, size, claim, position, received, two CRCs.
FRAME = struct.Struct("<II9QII")
EAGER, OFFER, GRANT, DATA, ACK, CREDIT, DEVICE_OFFER, RECEIPT, LANDED, NOTE = range(10)
PUSH, FAILURE = 11, 15
GROUP, EPOCH, PIECE, GUARD = 77, 3, 256 << 10, 4096
GRAIN = 32 << 10
DIGEST = 0xCBF29CE484222325  # Of the empty signature.


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ CRC_TABLE[(crc ^ byte) & 0xFF]
    return crc ^ 0xFFFFFFFF


class Peer:
    def __init__(self, checksums=False):
        self.checksums = checksums
        process_id = secrets.randbits(63)
        self.engine = _native.Engine.start(process_id, 1 << 20, 1 << 20)
        self.group = self.engine.open(
            id=GROUP, epoch=EPOCH, rank=0, process_ids=[process_id, 1], island=[0],
            parent=1, is_root=True,
            children=[], shm_fd=-1, slot_bytes=0, timeout=30,
        )  # fmt: skip
        self.controls, self.rails, self.position = [None] * 2, [None] * 2, 0
        self.link = self.engine.attach(1, [self.connect(0), self.connect(1)], None, checksums)

    @property
    def control(self):
        return self.controls[0]

    def connect(self, rail):
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        for sock, other in zip(ours, theirs, strict=True):
            sock.settimeout(30)
            other.setblocking(False)
        self.controls[rail], self.rails[rail] = ours
        control, stripe = ((sock.detach(), -1, False) for sock in theirs)
        return control, None, [stripe]

    def start(self, nbytes, sends=False):
        self.memory = np.zeros(nbytes + GUARD, "uint8")
        program = _native.Program("", 0)
        program.add_message(sends, 1, 0, Region(Space.OUTPUT, 0, nbytes), 0, [])
        return self.group.submit(program, 0, self.memory.ctypes.data, None, None, False)

    def frame(
        self, sock, kind, payload=b"", size=0, length=None, epoch=EPOCH, tag=0, received=0, claim=0
    ):
        length = len(payload) if length is None else length
        position = self.position if sock in self.controls else 1 << 20
        fields = (kind, length, GROUP, epoch, 0, tag, DIGEST, size, claim, position, received)
        header = FRAME.pack(*fields, crc32c(payload) if self.checksums else 0, 0)[:-4]
        return header + crc32c(header).to_bytes(4, "little") + payload

    def write(self, sock, *fields, **named):
        sock.sendall(frame := self.frame(sock, *fields, **named))
        self.position += len(frame) * (sock in self.controls)
        return frame

    def expect(self, kind):
        assert FRAME.unpack(self.control.recv(FRAME.size))[0] == kind

    def sync(self):
        """Return once the engine has read all the control frames so far."""
        self.write(self.control, NOTE, b"sync")
        until(lambda: (1, b"sync") in self.engine.take_notes())

    def await_read(self, rail):
        """Return once the engine has read all that was written to the rail's stripe."""
        until(lambda: fcntl.ioctl(self.rails[rail], termios.TIOCOUTQ, bytes(4)) == bytes(4))
        self.sync()

    def allow_push(self, nbytes):
        self.link.add_push_credit(nbytes)
        self.expect(CREDIT)

    def stripes_with_data(self, seconds):
        readable, _, _ = select.select(self.rails, [], [], seconds)
        return readable

    def offer(self, nbytes):
        operation = self.start(nbytes)
        self.write(self.control, OFFER, size=nbytes)
        self.expect(GRANT)
        return operation

    def assert_cut_off(self, operation):
        assert operation.wait(30)
        assert self.group.failure().cause is _native.Cause.died
        assert not self.memory.any()


@pytest.fixture
def peer(request):
    peer = Peer(checksums=getattr(request, "param", False))
    yield peer
    peer.group.close()
    for sock in (*peer.controls, *peer.rails):
        sock.close()
    peer.engine.stop()


def test_pieces_arrive_in_any_order_on_any_rail_and_count_once(peer):
    operation = peer.offer(PIECE + 10)
    for _ in range(2):
        peer.write(peer.rails[0], DATA, b"b" * 10, size=PIECE)
    assert not operation.wait(0.05)
    peer.write(peer.rails[1], DATA, b"a" * PIECE)
    peer.expect(ACK)
    assert operation.wait(30) and not operation.failed
    assert peer.memory.tobytes() == b"a" * PIECE + b"b" * 10 + bytes(GUARD)


def test_a_copy_that_is_overtaken_no_longer_touches_the_array(peer):
    operation = peer.offer(PIECE)
    peer.write(peer.rails[0], DATA, b"a" * 1000, length=PIECE)
    assert not operation.wait(0.05)
    peer.write(peer.rails[1], DATA, b"a" * PIECE)
    assert operation.wait(30) and not operation.failed
    peer.memory[:] = 0
    peer.rails[0].sendall(b"a" * (PIECE - 1000))
    peer.write(peer.rails[0], 99)
    assert peer.rails[0].recv(1) == b""  # So all that came before has been read.
    assert not peer.memory.any()


def test_a_receive_is_granted_before_any_offer_and_ends_only_with_one(peer):
    operation = peer.start(PIECE)
    peer.expect(GRANT)
    peer.write(peer.rails[0], DATA, b"a" * PIECE)
    peer.await_read(0)
    assert not operation.ended
    peer.write(peer.control, OFFER, size=PIECE)
    peer.expect(ACK)
    assert operation.wait(30) and not operation.failed
    assert peer.memory.tobytes() == b"a" * PIECE + bytes(GUARD)


def test_a_send_that_holds_a_grant_needs_no_answer(peer):
    peer.write(peer.control, GRANT, size=PIECE)
    peer.sync()
    peer.start(PIECE, sends=True)
    assert peer.stripes_with_data(30)


@pytest.mark.parametrize("terms", [{"size": PIECE + 1}, {"size": PIECE, "claim": 1}])
def test_a_grant_that_disagrees_moves_no_data(peer, terms):
    peer.write(peer.control, GRANT, **terms)
    peer.sync()
    peer.start(PIECE, sends=True)
    peer.expect(OFFER)
    peer.sync()
    assert not peer.stripes_with_data(0)


@pytest.mark.parametrize(("credit", "kind"), [(PIECE, PUSH), (PIECE - 1, OFFER)])
def test_a_send_goes_without_a_grant_only_within_its_credit(peer, credit, kind):
    peer.write(peer.control, CREDIT, claim=credit)
    peer.sync()
    peer.start(PIECE, sends=True)
    peer.expect(kind)
    peer.sync()
    assert bool(peer.stripes_with_data(0)) == (kind == PUSH)


@pytest.mark.parametrize("early", [0, 1000, PIECE, PIECE + 1000, 2 * PIECE])
def test_a_pushed_message_is_whole_wherever_its_receive_comes(peer, early):
    message = np.random.default_rng(early).bytes(2 * PIECE)
    peer.allow_push(2 * PIECE)
    peer.write(peer.control, PUSH, size=2 * PIECE)
    peer.sync()

    def write_range(start, stop):
        for offset in (0, PIECE):
            if start <= offset < stop:
                peer.write(peer.rails[0], DATA, size=offset, length=PIECE)
            peer.rails[0].sendall(message[max(start, offset) : min(stop, offset + PIECE)])

    write_range(0, early)
    peer.await_read(0)
    operation = peer.start(2 * PIECE)
    peer.expect(CREDIT)
    write_range(early, 2 * PIECE)
    peer.expect(ACK)
    assert operation.wait(30) and not operation.failed
    assert peer.memory.tobytes() == message + bytes(GUARD)


@pytest.mark.parametrize("agrees", [True, False])
def test_a_pushed_piece_that_overtakes_its_offer_waits_for_it(peer, agrees):
    peer.allow_push(2 * PIECE)
    operation = peer.start(PIECE)
    peer.expect(GRANT)
    peer.write(peer.rails[0], DATA, b"a" * 1000, length=PIECE, received=peer.position + FRAME.size)
    assert not operation.wait(0.05) and not peer.memory.any()
    peer.write(peer.control, PUSH, size=PIECE if agrees else 2 * PIECE)
    peer.rails[0].sendall(b"a" * (PIECE - 1000))
    peer.await_read(0)
    assert operation.wait(30) and operation.failed != agrees
    assert np.count_nonzero(peer.memory) == (PIECE if agrees else 0)


def test_a_peer_cannot_push_more_than_its_credit(peer):
    peer.allow_push(2 * PIECE - 1)
    operation = peer.start(8)
    for tag in (1, 2):
        peer.write(peer.control, PUSH, size=PIECE, tag=tag)
    peer.assert_cut_off(operation)


def test_a_frame_that_comes_again_on_another_rail_counts_once(peer):
    first = peer.write(peer.controls[0], NOTE, b"one")
    peer.controls[1].sendall(first)
    peer.write(peer.controls[1], NOTE, b"two")
    operation = peer.start(3)
    peer.write(peer.controls[1], EAGER, b"end", size=3)
    assert operation.wait(30) and not operation.failed
    assert [note for _, note in peer.engine.take_notes() if note] == [b"one", b"two"]


def test_a_new_connection_repeats_what_was_not_received(peer):
    for note in ("one", "two"):
        peer.engine.send_note(1, note)
    size = FRAME.size + 3
    sent = peer.control.makefile("rb").read(2 * size)
    operation = peer.start(1)
    peer.write(peer.control, EAGER, b"x", size=1, received=size)
    assert operation.wait(30)
    with peer.controls[0], peer.rails[0]:
        peer.link.reconnect(0, peer.connect(0))
    assert peer.control.recv(1000) == sent[size:]


@pytest.mark.parametrize(("gap", "received"), [(1, 0), (0, 1)])
def test_a_frame_out_of_place_cuts_the_link(peer, gap, received):
    operation = peer.start(8)
    peer.position += gap
    peer.write(peer.control, RECEIPT, received=received)
    peer.assert_cut_off(operation)


def test_traffic_of_another_epoch_is_dropped(peer):
    operation = peer.start(3)
    peer.write(peer.control, EAGER, b"old", size=3, epoch=EPOCH - 1)
    peer.write(peer.control, EAGER, b"new", size=3)
    assert operation.wait(30)
    assert peer.memory[:3].tobytes() == b"new"


@pytest.mark.parametrize(
    ("offset", "length"),
    [(0, 2**32 - 1), (PIECE, 11), (2 * PIECE, 10), (5, PIECE), (2**64 - PIECE, 10)],
)
def test_a_piece_outside_its_message_cuts_the_link(peer, offset, length):
    operation = peer.offer(PIECE + 10)
    peer.write(peer.rails[0], DATA, b"x" * 11, size=offset, length=length)
    peer.assert_cut_off(operation)


@pytest.mark.parametrize(
    ("kind", "length", "size"),
    [(EAGER, 2**31, 2**31), (EAGER, 4, 8), (FAILURE, 2**20, 0), (99, 0, 0), (DATA, 8, 0)],
)
def test_a_malformed_frame_cuts_the_link(peer, kind, length, size):
    operation = peer.start(8)
    assert not operation.wait(0.05)
    peer.write(peer.control, kind, b"x" * 8, size=size, length=length)
    peer.assert_cut_off(operation)


def test_a_peer_cannot_send_more_than_its_credit(peer):
    operation = peer.start(8)
    for tag in range(1, 5):
        peer.write(peer.control, EAGER, b"x" * 65536, size=65536, tag=tag)
    peer.assert_cut_off(operation)


def test_an_early_ack_does_not_free_a_buffer_that_is_being_sent(peer):
    operation = peer.start(40 * PIECE, sends=True)
    peer.expect(OFFER)
    peer.write(peer.control, GRANT, size=40 * PIECE)
    peer.write(peer.control, ACK)
    peer.assert_cut_off(operation)


def test_a_failed_group_no_longer_touches_its_arrays(peer):
    operation = peer.offer(PIECE)
    peer.write(peer.rails[0], DATA, b"", length=PIECE)
    assert not operation.wait(0.05)
    peer.group.fail(_native.Cause.aborted, "")
    peer.rails[0].sendall(b"x" * PIECE)
    peer.write(peer.rails[0], 99)
    assert peer.rails[0].recv(1) == b""  # So all that came before has been read.
    assert operation.failed and not peer.memory.any()


checked = pytest.mark.parametrize("peer", [True], indirect=True, ids=["checksums"])


def flipped(frame, at):
    return frame[:at] + bytes([frame[at] ^ 4]) + frame[at + 1 :]


@checked
@pytest.mark.parametrize("nbytes", [1, 7, 8, 3071, 3072, 3073, 20_011])
def test_the_checksum_is_crc32c(peer, nbytes):
    assert crc32c(b"123456789") == 0xE3069283  # The published check value.
    note = np.random.default_rng(nbytes).bytes(nbytes).hex()[:nbytes]
    peer.engine.send_note(1, note)
    frame = peer.control.makefile("rb").read(FRAME.size + nbytes)
    *_, of_payload, of_header = FRAME.unpack_from(frame)
    assert (of_payload, of_header) == (crc32c(note.encode()), crc32c(frame[: FRAME.size - 4]))


@checked
@pytest.mark.parametrize("at", [0, 4, 48, 64, FRAME.size - 1, FRAME.size + 1])
def test_a_damaged_control_frame_counts_against_its_rail_and_comes_again(peer, at):
    operation = peer.start(3)
    frame = peer.frame(peer.control, EAGER, b"abc", size=3)
    peer.controls[0].sendall(flipped(frame, at))
    until(lambda: peer.link.rails()[0].corrupted)
    assert not operation.ended and not peer.memory.any()
    peer.controls[1].sendall(frame)
    assert operation.wait(30) and not operation.failed
    assert peer.memory[:3].tobytes() == b"abc"
    assert [(rail.corrupted, rail.failures) for rail in peer.link.rails()] == [(1, 1), (0, 0)]


@checked
@pytest.mark.parametrize("damaged_begins", ["first", "second", "after the other has landed"])
def test_a_damaged_copy_of_a_piece_never_spoils_the_good_one(peer, damaged_begins):
    message = np.random.default_rng(0).bytes(2 * GRAIN)
    operation = peer.offer(2 * GRAIN)
    good = peer.frame(peer.rails[1], DATA, message[:GRAIN])
    bad = flipped(flipped(good, 500), 5000)
    parts = {
        "first": [(0, bad[:1000]), (1, good), (0, bad[1000:-1])],
        "second": [(1, good[:1000]), (0, bad[:-1]), (1, good[1000:])],
        "after the other has landed": [(1, good), (0, bad[:-1])],
    }
    for rail, part in parts[damaged_begins]:
        peer.rails[rail].sendall(part)
        peer.await_read(rail)
    peer.write(peer.rails[1], DATA, message[GRAIN:], size=GRAIN)
    assert operation.wait(30) and not operation.failed
    assert peer.memory.tobytes() == message + bytes(GUARD)
    peer.rails[0].sendall(bad[-1:])
    until(lambda: peer.link.rails()[0].corrupted == 1)
