"""How a rank's 256 MiB of buffers are divided, whatever the message size and the number of groups.

A rank has either a device or a share of a `cpu` island, so each half stands alone. Either keeps
9.4 MiB for its half of the pipes to 15 ranks on its host.
"""

MIB = 1 << 20

# A rank with a device: 76 + 36 + 56 + 2 * 8 * 2 = 200 MiB. Its collectives run in turn.
DEVICE_SCRATCH = 76 * MIB
STAGING = 36 * MIB
PARCEL_BYTES, PARCELS = 56 * MIB, 512
"""For sends and receives that are staged whole."""
TRANSFER_LANES = 8
"""For sends that find no room for that, and as many for receives."""
TRANSFER_PIECE = 1 * MIB
TRANSFER_STAGING = 2 * TRANSFER_PIECE
# Where NICs reach the device, 36 + 2 * 2 * 2 = 44 MiB more: there, the collectives' staging and
# that of some lanes has a twin. Half of the parcels' bytes move there too.
DIRECT_LANES = 2
DIRECT_PARCEL_BYTES = PARCEL_BYTES // 2
DEVICE_BOUNCE = 1 * MIB
"""Like `HOST_BOUNCE`. Only a transfer that finds neither a parcel nor a lane needs it."""

# A `cpu` rank: 128 + 2 * (64 * 0.25 + 1024 / 64) + 2 * 16 = 224 MiB.
HOST_ARENA = 128 * MIB
HOST_SCRATCH = 32 * MIB
"""The most that one collective takes of the arena, so that several groups can run at once."""
BOARD_SLOTS = ((64, 256 << 10), (1024, 16 << 10))
"""(groups, bytes): the shared-memory slots, two a group, of the first groups and of the rest."""
HOST_BOUNCE = 16 * MIB
"""Registered with RDMA NICs, each way. The users' arrays never are."""
