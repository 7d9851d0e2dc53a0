"""An adapter describes one of the machine's Vulkan devices, and `choose_adapter` picks the one that a user means."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from exprc.codegen_spirv.limits.profiles import Limits, Profile
from exprc.errors import DeviceError
from exprc.system import SYSTEM

KINDS = ("discrete", "integrated", "virtual", "software", "other")  # They are in order of preference.
GET_A_DRIVER = f"Install the GPU's Vulkan driver. {SYSTEM.vulkan.how_to_get_a_driver} CpuEngine needs none."


@dataclass(frozen=True)
class Adapter:
    """An Adapter has all that is known of a device before it is opened."""

    index: int  # This is its place in the Vulkan loader's list.
    name: str
    kind: str  # This is one of KINDS.
    version: tuple[int, int]  # This is the version of Vulkan that it supports.
    memory_bytes: int
    profile: Profile
    limits: Limits

    def __str__(self) -> str:
        return f"{self.index}: {self.name} ({self.kind})"


def choose_adapter(adapters: Sequence[Adapter], wanted: int | str | None) -> Adapter:
    """Return the adapter with this index or with this text in its name. Of several, the best kind wins.

    Digits are an index if a device has it. Otherwise three or more are a part of a name, such as "4090".
    """
    if not adapters:
        raise DeviceError("no-device", f"Vulkan found no device. {GET_A_DRIVER}")
    if isinstance(wanted, bool) or not isinstance(wanted, numbers.Integral | int | str | None):
        raise DeviceError("unknown-device", f"device must be an index or a part of a name, not {wanted!r}.")
    text = "" if wanted is None else str(wanted).strip().casefold()
    matches = [adapter for adapter in adapters if str(adapter.index) == text]
    is_short_number = text.isdecimal() and len(text) < 3
    may_be_name = isinstance(wanted, str | None) and not is_short_number
    if not matches and may_be_name:
        matches = [adapter for adapter in adapters if text in adapter.name.casefold()]
    if not matches:
        listed = "; ".join(map(str, adapters))
        raise DeviceError("unknown-device", f"no Vulkan device matches {wanted!r}. The devices are {listed}.")
    return min(matches, key=lambda adapter: KINDS.index(adapter.kind))
