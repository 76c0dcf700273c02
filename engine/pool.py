"""How a rank's 256 MiB of buffers are divided, whatever the message size and the number of groups.

A rank has either a device or a share of a `cpu` island, so each half stands alone.
"""

MIB = 1 << 20

# A rank with a device: 96 + 64 + 56 + 2 * 8 * 2 = 248 MiB. Its collectives run in turn.
DEVICE_SCRATCH = 96 * MIB
STAGING = 64 * MIB
PARCEL_BYTES, PARCELS = 56 * MIB, 512
"""For sends and receives that are staged whole."""
TRANSFER_LANES = 8
"""For sends that find no room for that, and as many for receives."""
TRANSFER_PIECE = 1 * MIB
TRANSFER_STAGING = 2 * TRANSFER_PIECE

# A `cpu` rank: 128 + 2 * (64 * 0.25 + 1024 / 64) = 192 MiB.
HOST_ARENA = 128 * MIB
HOST_SCRATCH = 32 * MIB
"""The most that one collective takes of the arena, so that several groups can run at once."""
BOARD_SLOTS = ((64, 256 << 10), (1024, 16 << 10))
"""(groups, bytes): the shared-memory slots, two a group, of the first groups and of the rest."""
