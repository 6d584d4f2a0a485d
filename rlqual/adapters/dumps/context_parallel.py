"""Puts a response's per-token values together from the slices that context-parallel ranks hold."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Slice:
    values: list[float]
    context: tuple[int, int] | None  # its rank and the number of ranks, if the file says


def reassemble(slices: list[Slice], total: int, response: int, padded: int | None) -> list[float] | None:
    """`slices` come in the order of their global ranks, where tensor-parallel copies are neighbours."""
    for part in slices:
        if len(part.values) == response:
            return part.values
    if declared := dict(sorted((part.context, part.values) for part in slices if part.context)):
        layouts = [list(declared.values())] if all(size == len(declared) for _, size in declared) else []
    else:
        strides = (stride for stride in range(1, len(slices)) if len(slices) % stride == 0)
        layouts = [[part.values for part in slices[::stride]] for stride in strides]
    for layout in layouts:
        for length in filter(None, (padded, total)):
            if (values := _unzigzag(layout, total, response, length)) is not None:
                return values
    return None


def _unzigzag(slices: list[list[float]], total: int, response: int, length: int) -> list[float] | None:
    """Of 2n equal chunks of the sequence, rank r holds the r-th from each end; a logit scores the next token."""
    chunks = 2 * len(slices)
    size = -(-length // chunks)
    owners = [min(chunk, chunks - 1 - chunk) for chunk in (at // size for at in range(total - response - 1, total - 1))]
    if [owners.count(rank) for rank in range(len(slices))] != list(map(len, slices)) or min(owners, default=0) < 0:
        return None
    streams = list(map(iter, slices))
    return [next(streams[owner]) for owner in owners]
