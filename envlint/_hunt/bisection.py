"""Bisect the preceding steps of a test to the few that reproduce its outcome."""

from collections.abc import Callable, Sequence

_MAX_CAUSES = 5


def bisect_single_cause[StepT](
    steps: Sequence[StepT], reproduces_outcome: Callable[[list[StepT]], bool]
) -> list[StepT]:
    """Return the one of `steps` for which `reproduces_outcome` holds, in log2(n) calls.

    The result is wrong if several steps are needed together, so the caller must confirm it.
    """
    remaining = list(steps)
    while len(remaining) > 1:
        middle = len(remaining) // 2
        remaining = (
            remaining[middle:] if reproduces_outcome(remaining[middle:]) else remaining[:middle]
        )
    return remaining


def bisect_multiple_causes[StepT](
    steps: Sequence[StepT],
    reproduces_outcome: Callable[[list[StepT]], bool],
    max_causes: int = _MAX_CAUSES,
) -> list[StepT]:
    """Return a small subsequence of `steps` for which `reproduces_outcome` holds.

    It must hold for all of `steps`. Each round finds the shortest sufficient prefix and keeps its
    last step, so this also handles steps that act only together, and a cleaner between them. Return
    an empty list if more than `max_causes` steps are required.
    """
    remaining: list[StepT] = list(steps)
    required: list[StepT] = []
    while remaining and len(required) < max_causes:
        lower_bound, upper_bound = 0, len(remaining)
        while upper_bound - lower_bound > 1:
            middle = (lower_bound + upper_bound) // 2
            if reproduces_outcome(remaining[:middle] + required):
                upper_bound = middle
            else:
                lower_bound = middle
        remaining, required = remaining[: upper_bound - 1], [remaining[upper_bound - 1], *required]
        if reproduces_outcome(required):
            return required
    return []
