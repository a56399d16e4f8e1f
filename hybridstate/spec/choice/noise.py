"""Random numbers that are a function of a request's seed and a token's position.

No generator has a state, so a token's noise is the same whichever step draws it, beside whichever
other requests, and after any draft.
"""

import hashlib

import torch

from hybridstate.errors import whole_number

MAX_SEED = 2**63 - 1
#: The numbers that are set aside for each position. A lane may be negative.
_LANES = 2**24
# SplitMix64's constants, as signed integers: its increment, and its rounds' shifts and factors.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def check_seed(seed: object) -> int | None:
    return None if seed is None else whole_number("seed", seed, 0, MAX_SEED)


def nth_seed(seed: int, kind: str, number: int) -> int:
    """One of many unrelated seeds, for requests or for samples. The first is `seed` itself."""
    return key_of(f"{seed} {kind} {number}") if number else seed


def key_of(seed: int | str) -> int:
    """Where a seed's numbers start. Hashing puts the numbers of similar seeds far apart."""
    digest = hashlib.blake2b(str(seed).encode(), digest_size=8).digest()
    return int.from_bytes(digest) & MAX_SEED


def uniform(keys: torch.Tensor, positions: torch.Tensor, lanes: torch.Tensor) -> torch.Tensor:
    """Float64 `[rows, nodes, lanes]` in (0, 1). `keys` is `[rows]`, `positions` `[rows, nodes]`."""
    starts = keys[:, None] + positions * _LANES * _INCREMENT
    bits = starts[..., None] + lanes * _INCREMENT
    for shift, factor in _ROUNDS:
        bits = (bits ^ _shifted(bits, shift)) * factor
    return (_shifted(bits, 12).double() + 0.5) * 2.0**-52


def _shifted(bits: torch.Tensor, shift: int) -> torch.Tensor:
    """A shift to the right that brings in zeros. torch's own repeats the sign."""
    return (bits >> shift) & ((1 << 64 - shift) - 1)
