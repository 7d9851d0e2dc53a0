"""Who may write to a folder on Windows. Wine keeps only an imitation of access lists, so these are built here."""

import struct

import pytest

from exprc.system.access_lists import others_can_write

ME, NEIGHBOUR = "S-1-5-21-11-22-3000000000-1001", "S-1-5-21-11-22-3000000000-1002"
SYSTEM, ADMINISTRATORS, USERS, SIGNED_IN, EVERYONE = "S-1-5-18", "S-1-5-32-544", "S-1-5-32-545", "S-1-5-11", "S-1-1-0"
FULL_CONTROL, MODIFY, READ_AND_EXECUTE = 0x1F01FF, 0x1301BF, 0x1200A9
INHERIT_ONLY = 0xB


def sid(text):
    revision, authority, *parts = map(int, text.split("-")[1:])
    return bytes([revision, len(parts)]) + authority.to_bytes(6, "big") + struct.pack(f"<{len(parts)}I", *parts)


def entry(who, rights, kind=0, flags=0x3):
    return struct.pack("<BBHI", kind, flags, 8 + len(sid(who)), rights) + sid(who)


def descriptor(owner, entries):
    if entries is None:
        return struct.pack("<BBHIIII", 1, 0, 0x8004, 20, 0, 0, 0) + sid(owner)
    body = b"".join(entries)
    access_list = struct.pack("<BBHHH", 2, 0, 8 + len(body), len(entries), 0) + body
    return struct.pack("<BBHIIII", 1, 0, 0x8004, 20 + len(access_list), 0, 0, 20) + access_list + sid(owner)


PROFILE = [entry(who, FULL_CONTROL) for who in (SYSTEM, ADMINISTRATORS, ME)]

PRIVATE = {
    "a folder of the profile": (ME, PROFILE),
    "made by an elevated process": (ADMINISTRATORS, PROFILE),
    "made by Python's mkdir with mode 0o700": (ME, [*PROFILE[:2], entry("S-1-3-4", FULL_CONTROL)]),
    "others may read": (ME, [*PROFILE, entry(USERS, READ_AND_EXECUTE)]),
    "each file's maker may write it": (ME, [*PROFILE, entry("S-1-3-0", 0x1000_0000, flags=INHERIT_ONLY)]),
    "others are denied": (ME, [entry(NEIGHBOUR, FULL_CONTROL, kind=1), *PROFILE]),
}
SHARED = {
    "another user owns it": (NEIGHBOUR, PROFILE),
    "it has no list": (ME, None),
    "at the root of a drive": (ME, [*PROFILE, entry(USERS, READ_AND_EXECUTE), entry(SIGNED_IN, MODIFY)]),
    "only its files inherit the right": (ME, [*PROFILE, entry(EVERYONE, 0x4000_0000, flags=INHERIT_ONLY)]),
    "others may on a condition": (ME, [*PROFILE, entry(NEIGHBOUR, MODIFY, kind=9)]),
    "an entry is of an unknown type": (ME, [*PROFILE, entry(ME, MODIFY, kind=5)]),
    **{
        f"a neighbour may {what}": (ME, [entry(NEIGHBOUR, right), *PROFILE])
        for what, right in {
            "add files": 0x2,
            "append": 0x4,
            "remove files": 0x40,
            "remove it": 0x1_0000,
            "change the list": 0x4_0000,
            "take it over": 0x8_0000,
            "do anything": 0x1000_0000,
        }.items()
    },
}


@pytest.mark.parametrize("case", PRIVATE | SHARED)
def test_a_folder_is_private_only_if_no_other_user_can_change_it(case):
    assert others_can_write(descriptor(*(PRIVATE | SHARED)[case]), ME) == (case in SHARED)
