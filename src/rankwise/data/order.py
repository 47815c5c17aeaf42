"""The order of the training sequences. It is computed from the seed, so a checkpoint need not store it.

Each epoch is shuffled by a Feistel network, which is a keyed one-to-one map on numbers of a fixed width. A result that
is not below the number of sequences goes through the network again until it is, which keeps the map one-to-one.
Stored runs resume in this order, so it is part of the run format.
"""

import hashlib

ROUNDS = 6
MASK_64 = 2**64 - 1


def sequence_at(position: int, sequences: int, seed: int) -> int:
    """Return which of the `sequences` a run reads at `position`. Positions count from 0 through all epochs."""
    epoch, index = divmod(position, sequences)
    key = int.from_bytes(hashlib.sha256(f"{seed} {epoch}".encode()).digest()[:8], "big")
    half_bits = max(2, ((sequences - 1).bit_length() + 1) // 2)
    half_mask = 2**half_bits - 1
    while True:
        left = index >> half_bits
        right = index & half_mask
        for round_number in range(ROUNDS):
            noise = _mix(key + (round_number << 56) + right) & half_mask
            left, right = right, left ^ noise
        index = (left << half_bits) | right
        if index < sequences:
            return index


def _mix(value: int) -> int:
    """Apply the SplitMix64 finaliser, in which every input bit affects every output bit."""
    value &= MASK_64
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & MASK_64
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & MASK_64
    return value ^ (value >> 31)
