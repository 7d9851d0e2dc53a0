"""This module makes Vulkan's C interface easier to call, using the declarations in the `vulkan` package.

That package's wrappers take ten times as long as the calls that they wrap, so we use the library and structs directly.
"""

import functools
import os
import re
from typing import Any

from exprc.engines.gpu.adapters import GET_A_DRIVER
from exprc.errors import DeviceError, OutOfMemoryError
from exprc.system import SYSTEM

for _name, _value in SYSTEM.vulkan.environment.items():
    os.environ.setdefault(_name, _value)

try:
    from vulkan import _vulkan
except OSError:
    raise DeviceError("no-loader", f"the Vulkan loader is not installed. {GET_A_DRIVER}") from None

vk: Any = _vulkan  # This has the constants, and `lib` has the functions.
ffi: Any = _vulkan.ffi
lib: Any = _vulkan.lib
NULL = ffi.NULL


@functools.cache
def _structure_type(name: str) -> int:
    """Return the sType of a struct. That of "SubmitInfo" is VK_STRUCTURE_TYPE_SUBMIT_INFO."""
    words = re.findall(r"EXT|KHR|16Bit|Float16|Int8|[A-Z][a-z]*|\d+", name)
    return int(getattr(vk, f"VK_STRUCTURE_TYPE_{'_'.join(words).upper()}"))


def struct(name: str, **fields: Any) -> Any:
    """Return a pointer to a new `Vk<name>` with its sType set. It keeps alive what its fields point to."""
    return ffi.gc(ffi.new(f"Vk{name} *", {"sType": _structure_type(name), **fields}), lambda _: fields)


def array(element: str, values: Any) -> Any:
    """Return a new C array with these values or, given a number, with that many zeros."""
    return ffi.new(f"{element}[]", values)


def strings(texts: list[str]) -> Any:
    """Return a C array of strings, which keeps them alive."""
    each = [array("char", text.encode()) for text in texts]
    return ffi.gc(array("char *", each), lambda _: each)


def text(characters: Any) -> str:
    """Decode a C string."""
    return str(ffi.string(characters).decode(errors="replace"))


def check(result: int | None) -> None:
    """Raise an error for a VkResult that is negative. A function without a result gives None."""
    if not result or result > 0:
        return
    if result in (vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_TOO_MANY_OBJECTS):
        raise OutOfMemoryError(
            "out-of-memory",
            "the Vulkan driver is out of memory. Drop tensors that are no longer needed, or work in smaller batches.",
        )
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceError(
            "device-lost",
            "the GPU was lost, and this engine's tensors with it. Drivers reset a GPU whose kernel runs for seconds. "
            "Make a new GpuEngine, and compute in smaller parts.",
        )
    name = ffi.string(ffi.cast("VkResult", result))
    raise DeviceError("vulkan-failed", f"Vulkan failed with {name}. EXPRC_DEBUG=validate may say why.")


def out(kind: str, function: Any, *arguments: Any) -> Any:
    """Return what a function writes through its last argument. A struct stays behind its pointer, which owns it."""
    pointer = ffi.new(f"{kind} *")
    check(function(*arguments, pointer))
    return pointer if ffi.typeof(kind).kind == "struct" else pointer[0]


def create(kind: str, owner: Any, **fields: Any) -> Any:
    """Create a `Vk<kind>` from the fields of its create info."""
    return out(f"Vk{kind}", getattr(lib, f"vkCreate{kind}"), owner, struct(f"{kind}CreateInfo", **fields), NULL)


def enumerated(element: str, function: Any, *arguments: Any) -> Any:
    """Return the array that one of Vulkan's enumerating functions fills. Its items live only as long as it does."""
    count = ffi.new("uint32_t *")
    check(function(*arguments, count, NULL))
    items = array(element, count[0])
    check(function(*arguments, count, items))
    return items


def enumerated_names(element: str, field: str, function: Any, *arguments: Any) -> set[str]:
    """Return the text in this field of each item that an enumerating function gives."""
    items = enumerated(element, function, *arguments)
    return {text(getattr(item, field)) for item in items}
