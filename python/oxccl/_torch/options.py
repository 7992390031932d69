"""Where PyTorch's options keep their fields.

Asking for three fields through its bindings takes longer than all else that a small call does here, so shortcuts read
them from memory. No layout is assumed: each field is set to several values in turn, and must then be in just one place.
"""

import ctypes
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import ReduceOp

from oxccl._torch.reductions import OPERATORS

_WORD = 8
_MOST_BYTES = 128
_LONGS = (-1, 0, 1, 0x1234_5678_9A)


class Layout(NamedTuple):
    kind: type
    # Of the pointer to the C++ structure, in the Python object. The others are offsets in that structure.
    pointer: int
    is_async: int
    timeout: int
    operator: int | None
    root: int | None
    operators: list[tuple[int, str]]


def find_layout(kind: type) -> Layout | None:
    """None, if this release of PyTorch keeps the fields in some other way."""
    operators: dict[object, int] = {ReduceOp.RedOpType(number): number for number in OPERATORS}
    try:
        return Layout(
            kind,
            object.__basicsize__,
            _find(kind, "asyncOp", 1, {False: 0, True: 1}),
            _find(kind, "timeout", 8, {timedelta(milliseconds=number): number for number in _LONGS}),
            _find(kind, "reduceOp", 1, operators) if hasattr(kind, "reduceOp") else None,
            _find(kind, "rootRank", 8, {number: number for number in _LONGS}) if hasattr(kind, "rootRank") else None,
            list(OPERATORS.items()),
        )
    except (AttributeError, OSError, RuntimeError, TypeError, ValueError):
        return None


def _find(kind: type, field: str, width: int, numbers: Mapping[object, int]) -> int:
    """`numbers` has values for the field, and what each must look like."""
    offsets = set(range(_MOST_BYTES))
    # Several objects, each with every value, so that nothing else can seem to be the field.
    for options in [kind(), kind()]:
        address = int.from_bytes(_peek(id(options) + object.__basicsize__, _WORD), sys.byteorder)
        for value, number in numbers.items():
            setattr(options, field, value)
            memory, wanted = _peek(address, _MOST_BYTES), number.to_bytes(width, sys.byteorder, signed=True)
            offsets = {offset for offset in offsets if memory.startswith(wanted, offset)}
    [offset] = offsets
    return offset


def _peek(address: int, nbytes: int) -> bytes:
    """As much as can be read. The kernel does the reading, so a wrong address is harmless."""
    reader, writer = os.pipe()
    try:
        count = 0
        with suppress(OSError):
            while count < nbytes:
                count += os.write(writer, (ctypes.c_char * _WORD).from_address(address + count))
        return os.read(reader, count)
    finally:
        os.close(reader)
        os.close(writer)
