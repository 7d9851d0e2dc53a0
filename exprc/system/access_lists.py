"""This module judges a Windows security descriptor, which names a folder's owner and lists who may do what with it.

A user or a group is known by its security identifier (SID), such as "S-1-5-18". The layouts are those of [MS-DTYP].
"""

import struct
from collections.abc import Iterator

SYSTEM_ACCOUNT, ADMINISTRATORS = "S-1-5-18", "S-1-5-32-544"
# These stand for whoever makes a file, and for whoever owns it. Neither lets in anyone who could not write already.
_CREATOR_OWNER, _OWNER_RIGHTS = "S-1-3-0", "S-1-3-4"

_DESCRIPTOR = struct.Struct("<2xHI8xI")  # It has the flags, and the offsets of the owner and of the access list.
_LIST_HEADER = struct.Struct("<4xH2x")
_ENTRY_HEADER = struct.Struct("<BxHI")  # It has the entry's type, its size and its rights.
_HAS_ACCESS_LIST = 0x4

_ALLOWS, _ALLOWS_ON_CONDITION = 0x0, 0x9
_DENYING_TYPES = (0x1, 0x6, 0xA, 0xC)
_RIGHTS_TO_CHANGE = (
    0x2  # FILE_ADD_FILE, which for a file is FILE_WRITE_DATA
    | 0x4  # FILE_ADD_SUBDIRECTORY, which for a file is FILE_APPEND_DATA
    | 0x40  # FILE_DELETE_CHILD
    | 0x1_0000  # DELETE
    | 0x4_0000  # WRITE_DAC
    | 0x8_0000  # WRITE_OWNER
    | 0x1000_0000  # GENERIC_ALL
    | 0x4000_0000  # GENERIC_WRITE
)


def others_can_write(descriptor: bytes, user: str) -> bool:
    """Return whether anyone but `user`, the administrators and the system owns the folder, or may change its files.

    `descriptor` is in the self-relative form. Entries that only the folder's files inherit count too. An entry that
    denies access is not trusted to outweigh one that allows it, since that depends on who is in which group.
    """
    flags, owner_at, list_at = _DESCRIPTOR.unpack_from(descriptor)
    if not (owner_at and list_at and flags & _HAS_ACCESS_LIST):  # Without a list, as on FAT, everyone may do anything.
        return True
    trusted = {user, SYSTEM_ACCOUNT, ADMINISTRATORS}
    writers = set(_writers(descriptor, list_at)) - {_CREATOR_OWNER, _OWNER_RIGHTS}
    return not {read_sid(descriptor, owner_at), *writers} <= trusted


def read_sid(data: bytes, start: int) -> str:
    """Return the text of the security identifier that starts here."""
    revision, count, authority = struct.unpack_from("BB6s", data, start)
    parts = struct.unpack_from(f"<{count}I", data, start + 8)
    return "-".join(map(str, ["S", revision, int.from_bytes(authority, "big"), *parts]))


def _writers(descriptor: bytes, list_at: int) -> Iterator[str | None]:
    """Yield those whom the list gives a right to change something. None stands for an entry of an unknown layout."""
    (count,) = _LIST_HEADER.unpack_from(descriptor, list_at)
    start = list_at + _LIST_HEADER.size
    for _ in range(count):
        kind, size, rights = _ENTRY_HEADER.unpack_from(descriptor, start)
        if kind not in _DENYING_TYPES and rights & _RIGHTS_TO_CHANGE:
            yield read_sid(descriptor, start + _ENTRY_HEADER.size) if kind in (_ALLOWS, _ALLOWS_ON_CONDITION) else None
        start += size
