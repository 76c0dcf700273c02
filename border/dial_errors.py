"""The ways in which the other end of a connection can turn it down."""


class Refused(ConnectionRefusedError):
    """The other end is not who it should be."""


class OtherSecret(Refused):
    """The other end speaks the protocol, but has another key."""


class HungUp(ConnectionResetError):
    """The other end closed the connection. A busy listener may do so, so this proves no death."""


class PeerOutOfFiles(Refused):
    """The other end is alive, but cannot take another connection."""
