"""Prefetch in threads, so that decoding overlaps compute. Pillow releases the GIL."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain

BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Rereadable[Result]:
    """An iterable that calls `read` again for each pass."""

    read: Callable[[], Iterator[Result]]

    def __iter__(self) -> Iterator[Result]:
        return self.read()


def _spare_cores() -> int:
    """This process's share of the cores that it may use, up to 16 since threads share the GIL."""
    import joblib  # It takes a tenth of a second, which a command with nothing to do can spare.

    return min(16, max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


def batched[Task](
    tasks: Iterable[Task], count: int, size_of: Callable[[Task], int] = lambda _: 0, size: int = 1
) -> Iterator[list[Task]]:
    """Lists that end at `count` tasks, or as soon as their sizes add up to `size`."""
    batch, held = [], 0
    for task in tasks:
        batch.append(task)
        held += size_of(task)
        if len(batch) == count or held >= size:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def prefetch[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int | None = None
) -> Iterator[Result]:
    """`map(function, tasks)` in order, with at most `workers + 1` results held at a time."""
    workers = workers or _spare_cores()
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_each[Task, Result](
    function: Callable[[Task], Result],
    batches: Iterable[Iterable[Task]],
    workers: int | None = None,
) -> Iterator[Result]:
    """`function` of every task in order. A thread takes a whole batch, for tasks that are short."""
    return chain.from_iterable(prefetch(lambda batch: list(map(function, batch)), batches, workers))


def prefetch_batches[Batch: Sequence, Result](
    load: Callable[..., object],
    batches: Iterable[Batch],
    join: Callable[[Batch, list], Result],
    workers: int | None = None,
) -> Iterator[Result]:
    """For each batch in order, `join(batch, [load(item) for item in batch])`.

    All workers share each batch. With a batch each, a GPU would wait seconds for its first.
    """
    workers = workers or _spare_cores()
    with ThreadPoolExecutor(workers) as pool:

        def make(batch: Batch) -> Result:
            pieces = batched(batch, math.ceil(len(batch) / workers))
            loaded = pool.map(lambda piece: list(map(load, piece)), pieces)
            return join(batch, list(chain.from_iterable(loaded)))

        yield from prefetch(make, batches, BATCHES_AHEAD)
