"""Bank conflicts and coalescing, from the addresses that the emulator has logged. This is translated code."""

from __future__ import annotations

from typing import Annotated

from cubinery.cycles.machine import REGION_LOW, SECTOR_BITS
from cubinery.cycles.steps import LANES, LINE, SECTOR
from cubinery.native.kinds import Array, Int32, NativeRecord

SHARED, LOCAL, GLOBAL = range(3)
_BANKS, _WORD = 32, 4
_TAGS = 4  # that L1 looks up in a cycle, once it has more than that many. Ernst's gpu-strides


class LoggedAccess(NativeRecord):
    """Of one warp. Each address has the number of its allocation, or of a window, from `AddressWindows.offset_bits`."""

    warp: Int32
    pc: Int32
    run: Int32  # that it is in
    lanes: Int32
    size: Int32  # in bytes, for each thread
    window: Int32  # that all its addresses are in, or 0
    writes: Int32
    is_atomic: Int32
    addresses: Annotated[Array[int], LANES]


class AddressWindows(NativeRecord):
    offset_bits: int
    shared: int
    local: int
    window_mask: int  # the bits of an address in either that count
    addresses: Annotated[Array[int], LANES]  # room for those of one space; -1 for a lane that takes no part
    last: Annotated[Array[int], _BANKS]  # and for the lanes of each bank, as a list
    before: Annotated[Array[int], LANES]
    depths: Annotated[Array[int], _BANKS]


class Digest(NativeRecord):
    wavefronts: Int32
    fewest_wavefronts: Int32
    lines: Int32  # passes through L1
    sectors: Int32
    fewest_sectors: Int32
    first: Int32  # of its lines
    count: Int32
    depth: Int32  # of a global atomic: the most lanes with one address


def _are_paired(addresses: Array[int], distance: int) -> bool:
    for lane in range(LANES):
        if addresses[lane] != addresses[lane ^ distance] and addresses[lane] | addresses[lane ^ distance] >= 0:
            return False
    return True


def _passes(room: AddressWindows, start: int, stop: int, width: int, is_atomic: bool) -> int:
    """Over the banks, for some lanes. Only plain accesses to one word are served together."""
    addresses, columns, most = room.addresses, _BANKS * _WORD // width, 0
    for column in range(columns):
        room.last[column], room.depths[column] = -1, 0
    shift = (width - 1).bit_count()
    for lane in range(start, stop):
        word = addresses[lane] >> shift
        other = room.last[word & columns - 1]
        while other >= 0 and addresses[other] >> shift != word:
            other = room.before[other]
        if word >= 0 and (other < 0 or is_atomic):
            room.before[lane], room.last[word & columns - 1] = room.last[word & columns - 1], lane
            room.depths[word & columns - 1] += 1
            most = max(most, room.depths[word & columns - 1])
    return most


def _wavefronts(room: AddressWindows, access: LoggedAccess, digest: Digest, is_shared: bool) -> int:
    """A pass serves a whole warp at 32 bits, half a warp at 64 and a quarter at 128. A load serves twice as many lanes
    if every lane has the same address as its neighbour, or every lane the same as the one two away."""
    width, total = max(access.size, _WORD), 0
    lanes = LANES * _WORD // width
    if lanes < LANES and not access.writes and (_are_paired(room.addresses, 1) or _are_paired(room.addresses, 2)):
        lanes *= 2
    for group in range(LANES // lanes):
        passes = _passes(room, group * lanes, (group + 1) * lanes, width, is_shared and access.is_atomic != 0)
        total += passes
        digest.fewest_wavefronts += is_shared and passes > 0
    return total


def _add_sector(lines: Array[int], first: int, end: int, address: int, offset_bits: int) -> int:
    """Gives the new end of the lines."""
    line = address >> offset_bits << REGION_LOW | (address & (1 << offset_bits) - 1) // LINE << SECTOR_BITS
    at = end - 1
    while at >= first and lines[at] >> SECTOR_BITS != line >> SECTOR_BITS:
        at -= 1
    if at < first:
        lines[end], at, end = line, end, end + 1
    lines[at] |= 1 << address % LINE // SECTOR
    return end


def _coalesce(room: AddressWindows, access: LoggedAccess, digest: Digest, lines: Array[int]) -> None:
    addresses, first, distinct, highest = room.addresses, digest.first + digest.count, 0, -1
    end = first
    for lane in range(LANES):
        same = 0
        for other in range(lane if addresses[lane] <= highest else 0):
            same += addresses[other] == addresses[lane]
            if same and not access.is_atomic:
                break
        if addresses[lane] >= 0 and not same:
            end = _add_sector(lines, first, end, addresses[lane], room.offset_bits)
            distinct, highest = distinct + 1, max(highest, addresses[lane])
        if addresses[lane] >= 0 and access.is_atomic:
            digest.depth = max(digest.depth, same + 1)
    for at in range(first, end):
        digest.sectors += (lines[at] & (1 << SECTOR_BITS) - 1).bit_count()
    digest.count += end - first
    digest.fewest_sectors += (distinct * access.size + SECTOR - 1) // SECTOR
    digest.lines += max(
        _wavefronts(room, access, digest, False), (end - first + _TAGS - 1) // _TAGS + (end - first > _TAGS)
    )


def _gather(room: AddressWindows, access: LoggedAccess, space: int) -> bool:
    """Whether any lane is there. In the caches, each word of a thread's local memory is beside that of the next."""
    found, width = False, max(access.size, _WORD)
    for lane in range(LANES):
        address = access.addresses[lane]
        window = access.window if access.window else address >> room.offset_bits
        own = SHARED if window == room.shared else LOCAL if window == room.local else GLOBAL
        if own != space or not access.lanes >> lane & 1 or address < 0:
            address = -1
        elif space == SHARED:
            address &= room.window_mask
        elif space == LOCAL:
            address = (address & room.window_mask & -width) * LANES + lane * width
        room.addresses[lane], found = address, found or address >= 0
    return found


def digest_all(
    room: AddressWindows, accesses: Array[LoggedAccess], count: int, digests: Array[Digest], lines: Array[int]
) -> int:
    """Gives the count of the lines. A generic access may have lanes in each space."""
    end = 0
    for at in range(count):
        access, digest = accesses[at], digests[at]
        digest.first = end
        if access.window != room.local and _gather(room, access, SHARED):
            digest.wavefronts = _wavefronts(room, access, digest, True)
        if access.window != room.shared and _gather(room, access, LOCAL):
            _coalesce(room, access, digest, lines)
        if not access.window and _gather(room, access, GLOBAL):
            _coalesce(room, access, digest, lines)
        end += digest.count
    return end


def lines_of_rows(starts: Array[int], count: int, length: int, offset_bits: int, lines: Array[int]) -> int:
    """The same for the rows of a box."""
    end = 0
    for row in range(count):
        for sector in range(starts[row] // SECTOR, (starts[row] + length + SECTOR - 1) // SECTOR):
            end = _add_sector(lines, max(end - 1, 0), end, sector * SECTOR, offset_bits)
    return end
