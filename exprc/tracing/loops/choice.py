"""Decides whether a serial kernel is the quickest way to run a nest. It goes by counts, never by a clock."""

from __future__ import annotations

from typing import TYPE_CHECKING

from exprc.tracing.nests.nest import Tally

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# A loop with no more than this many of each unrolls, since its operations then fuse with those around it. An
# operation on a slice that changes counts as an access to an element, since each tends to be a kernel of its own.
UNROLLED_ELEMENT_ACCESSES = 16
UNROLLED_OPERATIONS = 128
UNROLLED_TRIPS = 256
# Below this many elements, an operation gains less from threads than it takes to launch a kernel for it.
SMALL_FORMULA = 4096
# Outside a loop, an operation of under this many elements is not worth a kernel and a replay of its own.
MINOR_FORMULA = 1 << 16
# One thread takes about as long for this many elements of a formula as for one access to a single element.
ELEMENTS_PER_ACCESS = 8
# From this many elements on, tracing each trip costs less than leaving threads idle.
LARGE_FORMULA = 1 << 18
# Tracing a loop anew on each call takes about as long as one thread does for so many elements of formulas.
RERUN_ELEMENTS = 1 << 26


def is_worth_rolling(tally: Tally, is_whole_call: bool, has_varying_integer: bool) -> bool:
    """Return whether the nest is too long to unroll, or would unroll in another way on each call."""
    if _is_stencil(tally):
        return False
    unfused = tally.element_accesses + tally.operations * tally.has_varying_slice
    if unfused > UNROLLED_ELEMENT_ACCESSES or tally.operations > UNROLLED_OPERATIONS:
        return True
    may_vary = tally.has_open_ended_loop or tally.branches_in_loop or (has_varying_integer and tally.trips > 0)
    # A short loop over mere numbers often works out a shape, which the tracer needs as a constant.
    is_numerical = is_whole_call or tally.element_accesses > 0 or tally.operations > 0
    return tally.trips > UNROLLED_TRIPS or (may_vary and is_numerical)


def _is_stencil(tally: Tally) -> bool:
    """Return whether the loops go through a few fixed cases of whole arrays, such as the offsets of a stencil."""
    may_vary = tally.has_open_ended_loop or tally.has_varying_count or tally.reduces_in_loop or tally.element_accesses
    return not may_vary and 0 < tally.operations <= UNROLLED_OPERATIONS and tally.trips <= UNROLLED_TRIPS


def suits_one_thread(tally: Tally) -> bool:
    """Return whether the nest's operations on whole arrays are small, or are a small part of its work."""
    are_small = tally.largest_in_loop < SMALL_FORMULA and tally.largest_formula < MINOR_FORMULA
    return are_small or tally.formula_elements <= ELEMENTS_PER_ACCESS * tally.element_accesses


def beats_tracing(tally: Tally) -> bool:
    """Return whether one thread is quicker than tracing each trip, for a loop that cannot be rolled in another way."""
    return tally.largest_formula < LARGE_FORMULA


def beats_reruns(tally: Tally, tracer: Tracer) -> bool:
    """Return whether one thread is quicker than tracing each call, given a tracer that has just ended one."""
    has_done_little = not tracer.is_dry_run and tracer.costs.in_numpy < RERUN_ELEMENTS  # A loop may end early.
    return tracer.plain_reason is not None or has_done_little or tally.formula_elements < RERUN_ELEMENTS


def is_scalar_work(tally: Tally) -> bool:
    """Return whether the nest is no work for a GPU, as it goes element by element, or through slices that change."""
    return tally.operations == 0 or tally.has_varying_slice or tally.element_accesses > 4 * tally.operations
