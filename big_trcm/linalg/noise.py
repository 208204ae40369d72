"""Random numbers that depend on a seed and a position alone, and so not on how data is cut."""

import numpy as np
from scipy.special import ndtri


def normal_at(positions: np.ndarray, *seed: int) -> np.ndarray:
    """Independent standard normal numbers, one for each distinct position."""
    return ndtri(((_bits(positions, seed) >> 12) + 0.5) * 2.0**-52)


def signs_at(positions: np.ndarray, *seed: int) -> np.ndarray:
    """Independent numbers that are 1 or -1."""
    return (_bits(positions, seed) >> 63) * 2.0 - 1


def _bits(positions: np.ndarray, seed: tuple[int, ...]) -> np.ndarray:
    """These entries of a SplitMix64 stream, which can be entered at any point."""
    bits = positions.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits ^= bits >> shift
        bits *= np.uint64(multiplier)
    bits ^= bits >> 31
    return bits
