"""The state of a loop as JSON and a list of arrays, from which it comes back bit for bit.

A saved result is for people and other programs. A state is rewritten often, may have thousands of
small arrays, and must keep their order in memory and the types of its scalars.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from big_trcm.engine.handles import Kept, Shelf
from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Dense, Diagonal, Identity, LowRankPlusDiagonal
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision
from big_trcm.storage.scratch import ScratchArray

OPERATORS = (
    BlockDiagonal,
    Dense,
    Diagonal,
    Identity,
    InverseCholesky,
    LowRankPlusDiagonal,
    SparsePrecision,
)
_SPARSE = {"csr": scipy.sparse.csr_array, "csc": scipy.sparse.csc_array}


class Encoder:
    """Describes a state, and gathers the ``arrays`` in memory and the ones ``in_scratch``."""

    def __init__(self, types: Iterable[type]) -> None:
        self.arrays: list[np.ndarray] = []
        self.in_scratch: list[ScratchArray] = []
        self._types = {*OPERATORS, *types}
        self._positions: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        match value:
            case np.generic():
                return ["scalar", self._position(np.array(value), self.arrays)]
            case None | bool() | int() | float() | str():
                return value
            case np.ndarray():
                return ["array", self._position(value, self.arrays)]
            case ScratchArray():
                return ["scratch", self._position(value, self.in_scratch)]
            case Shelf():
                return ["shelf"]
            case tuple():
                return ["tuple", *map(self.encode, value)]
            case list():
                return ["list", *map(self.encode, value)]
            case dict():
                return ["dict", *map(self.encode, value.items())]
            case np.random.Generator():
                return ["generator", value.bit_generator.state]
            case scipy.sparse.csr_array() | scipy.sparse.csc_array():
                parts = (value.data, value.indices, value.indptr, value.shape)
                return ["sparse", value.format, *map(self.encode, parts)]
        if type(value) not in self._types:
            raise TypeError(f"This stage does not list {type(value).__name__} among its types.")
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return ["dataclass", _name(type(value)), self.encode(fields)]

    def _position(self, value: Any, gathered: list[Any]) -> int:
        if id(value) not in self._positions:
            self._positions[id(value)] = len(gathered)
            gathered.append(value)
        return self._positions[id(value)]


class Decoder:
    """The reverse. What was in scratch is now on ``shelf``. Only ``types`` are ever built."""

    def __init__(
        self,
        types: Iterable[type],
        arrays: Sequence[np.ndarray],
        in_scratch: Sequence[Kept],
        shelf: Shelf,
    ) -> None:
        self._types = {_name(cls): cls for cls in (*OPERATORS, *types)}
        self._arrays, self._in_scratch, self._shelf = arrays, in_scratch, shelf

    def decode(self, description: Any) -> Any:
        match description:
            case None | bool() | int() | float() | str():
                return description
            case ["scalar", position]:
                return self._arrays[position][()]
            case ["array", position]:
                return self._arrays[position]
            case ["scratch", position]:
                return self._in_scratch[position]
            case ["shelf"]:
                return self._shelf
            case ["tuple", *items]:
                return tuple(map(self.decode, items))
            case ["list", *items]:
                return list(map(self.decode, items))
            case ["dict", *items]:
                return dict(map(self.decode, items))
            case ["generator", state]:
                rng = np.random.default_rng(0)
                rng.bit_generator.state = state
                return rng
            case ["sparse", layout, *parts, shape]:
                matrix = _SPARSE[layout](tuple(map(self.decode, parts)), self.decode(shape))
                matrix.check_format()  # Compiled code trusts these indices.
                return matrix
            case ["dataclass", name, fields] if name in self._types:
                return self._types[name](**self.decode(fields))
        raise ValueError(
            f"The checkpoint holds {str(description)[:80]}, which this job never writes. Remove "
            "it to start afresh."
        )


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"
