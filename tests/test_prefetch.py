"""Threads decode ahead of the network, in order and within a bound."""

import itertools
import threading

import pytest

from pvit.prefetch import BATCHES_AHEAD, batched, prefetch_batches


def keep(batch, loaded):
    return batch, loaded


@pytest.mark.parametrize("workers", [1, 3, 16])
def test_each_batch_comes_whole_and_in_order(workers):
    batches = list(batched(range(100), 7))
    found = list(prefetch_batches(str, batches, keep, workers))
    assert found == [(batch, list(map(str, batch))) for batch in batches]


def test_all_workers_share_a_single_batch():
    together = threading.Barrier(4, timeout=30)
    ((_, places),) = prefetch_batches(lambda _: together.wait(), [range(4)], keep, 4)
    assert sorted(places) == [0, 1, 2, 3]


def test_more_workers_hold_no_more_batches():
    numbers = itertools.count()
    results = prefetch_batches(str, batched(numbers, 10), keep, 16)
    next(results)
    results.close()
    assert next(numbers) == 10 * (BATCHES_AHEAD + 1)


def test_an_error_comes_after_the_batches_before_it():
    results = prefetch_batches(lambda number: 1 / number, [[1, 2], [4, 0]], keep, 2)
    assert next(results)[1] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)
