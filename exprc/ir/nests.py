"""Rearranges a launch's loops by their numbers. Every backend starts its schedule from this."""

import functools
from collections.abc import Iterable, Sequence

from exprc.ir.kernel import Form, Kernel
from exprc.ir.plan import Launch, Loop, Nest, points


def specialised(launch: Launch) -> Launch:
    """The same work, without the index terms that are 0, and with strides only for addresses in use."""
    kernel = _without_terms(launch.kernel, frozenset([n for n in launch.kernel.coefficients if not launch.sizes[n]]))
    used = set(kernel.addresses)
    if kernel.form in (Form.REDUCE, Form.CONTRACT) and not points(launch.nests[-1]):
        # An empty sweep has no valid address, yet a load that is hoisted out of it is still made.
        used = {address for address in used if not kernel.swept[address]}
    if len(used) == len(kernel.swept):
        return launch._replace(kernel=kernel)

    def kept(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([number if address in used else 0 for address, number in enumerate(numbers)])

    nests = tuple([tuple([Loop(length, kept(strides)) for length, strides in nest]) for nest in launch.nests])
    return launch._replace(kernel=kernel, nests=nests, offsets=kept(launch.offsets))


@functools.lru_cache(maxsize=1 << 10)
def _without_terms(kernel: Kernel, zero_sizes: frozenset[int]) -> Kernel:
    """Cached also so that equal kernels are one object, which works out its properties once."""
    return kernel.without_terms(zero_sizes)


def merged(loops: Iterable[Loop], reorder: bool = True) -> list[Loop]:
    """Outermost first: no loop of length 1, and neighbours that walk memory as one loop made into one."""
    longer = [loop for loop in loops if loop.length != 1]
    result: list[Loop] = []
    for loop in sorted(longer, key=lambda loop: -sum(map(abs, loop.strides))) if reorder else longer:
        whole = tuple([stride * loop.length for stride in loop.strides])
        outer = [k for k in range(len(result)) if result[k].strides == whole and (reorder or k == len(result) - 1)]
        result.append(Loop(result.pop(outer[0]).length * loop.length, loop.strides) if outer else loop)
    return result


def without(loops: Sequence[Loop], loop: Loop) -> Nest:
    return tuple([other for other in loops if other is not loop])
