"""Repairs a missing stall in the code of NVRTC 13.0's ptxas, for sm_80 to sm_90.

`CS2R Rn, SRZ` zeroes two registers, and takes longer than other instructions of fixed latency. If a predicated write
to them follows, ptxas lets their readers wait for that write alone. A thread whose predicate is false may then read
what the registers held before: a null pointer passes its check, and the kernel faults.
"""

import struct
from collections.abc import Iterator

import numpy as np

_CS2R, _BRANCHES, _ALWAYS = 0x805, 0x940, 7  # an opcode, the first of 16 that may jump, and the predicate PT
_LATENCY = 14  # the most cycles that ptxas leaves between a CS2R and a reader, where it does see the dependency
_STALL_SHIFT, _KEEPS_WARP = 41, 1 << 45  # in an instruction's high word. A long stall must let another warp issue.
_EXECUTABLE = 4


def with_missing_stalls(cubin: bytes) -> bytes:
    """Returns the cubin with a longer stall on each such CS2R. No other bit changes."""
    repaired = bytearray(cubin)
    for code in _code_sections(repaired):
        for at in np.flatnonzero((code[:, 0] & 0xFFF) == _CS2R):
            if missing := _missing_cycles(code[at : at + _LATENCY].tolist()):
                code[at, 1] = (int(code[at, 1]) + (missing << _STALL_SHIFT)) & ~_KEEPS_WARP
    return bytes(repaired)


def _missing_cycles(instructions: list[list[int]]) -> int:
    """Returns how much too early the first's result may be read, after a predicated write. It errs toward more."""
    (low, high), *following = instructions
    zeroed, cycles, is_rewritten = low >> 16 & 0xFE, _stall(high), False
    for low, high in following:
        may_read = zeroed & 0xFC in (low >> 24 & 0xFC, low >> 32 & 0xFC, high & 0xFC)  # an operand may be 4 wide
        if is_rewritten and (may_read or low & 0xFF0 == _BRANCHES):
            return max(_LATENCY - cycles, 0)
        is_rewritten |= low >> 12 & 0xF != _ALWAYS and low >> 16 & 0xFE == zeroed
        cycles += _stall(high)
    return 0


def _stall(high: int) -> int:
    return high >> _STALL_SHIFT & 0xF


def _code_sections(elf: bytearray) -> Iterator[np.ndarray]:
    """Yields writable views of the instructions, as pairs of 64-bit words."""
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    for entry in range(table, table + count * entry_bytes, entry_bytes):
        flags, offset, size = struct.unpack_from("<8xQ8xQQ", elf, entry)
        if flags & _EXECUTABLE:
            yield np.frombuffer(elf, "<u8", size // 8, offset).reshape(-1, 2)
