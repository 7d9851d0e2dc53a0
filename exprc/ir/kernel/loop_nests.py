"""Rearranges a launch's loops by their numbers. Every backend starts its schedule from this."""

import functools
from collections.abc import Iterable, Sequence

from exprc.ir.kernel.kernel import Form, Kernel
from exprc.ir.kernel.launch import Buffer, Launch, Loop, Nest, points


def specialised(launch: Launch, general: bool = False) -> Launch:
    """The same work, with strides only for addresses in use and, unless `general`, without index terms that are 0."""
    zero_sizes = () if general else [number for number in launch.kernel.coefficients if not launch.sizes[number]]
    kernel = _without_terms(launch.kernel, frozenset(zero_sizes))
    used = set(kernel.addresses)
    if kernel.form in (Form.REDUCE, Form.MATMUL) and not points(launch.nests[-1]):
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


def one_point(kernel: Kernel) -> Launch:
    """A launch that is never run, for what depends on the kernel alone."""
    nests = ((),) * {Form.MAP: 1, Form.MATMUL: 4, Form.ATTENTION: 5, Form.SCAN: 3}.get(kernel.form, 2)
    sizes = 1 + max([*kernel.coefficients, *(x.detail for x in kernel.body if x.op == "size")], default=0)
    buffers = tuple([Buffer("argument", number) for number in range(len(kernel.buffers))])
    return Launch(kernel, nests, (0,) * len(kernel.swept), (1,) * sizes, buffers, (), "")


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
