"""The processes that torchrun started, or the only one."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pvit.errors import PvitError

log = logging.getLogger(__name__)


# The others wait this long while the first rank fits a head or writes a store.
TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def barrier(self) -> None:
        if self.size > 1:
            import torch
            import torch.distributed as dist

            dist.all_reduce(torch.zeros(1))  # `dist.barrier` would go through a GPU.

    def on_first[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on the first rank alone, and give every rank its result."""
        if self.size == 1:
            return function()
        import torch
        import torch.distributed as dist

        result: list[Any] = [_on_all_cores(function) if self.rank == 0 else None]
        dist.broadcast_object_list(result, device=torch.device("cpu"))
        return result[0]


def _on_all_cores[Value](function: Callable[[], Value]) -> Value:
    """torchrun gives each rank one thread, but the other ranks are idle while this one works."""
    import joblib
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads, joblib.cpu_count()))
    try:
        return function()
    finally:
        torch.set_num_threads(threads)


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Without a launcher this gives one rank, and does not load torch.

    A launcher other than torchrun may leave out LOCAL_RANK and LOCAL_WORLD_SIZE.
    """
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size > 1 and "RANK" not in os.environ:
        log.info("WORLD_SIZE is set but RANK is not, so this process works alone.")
        size = 1
    if size == 1:
        yield Ranks()
        return
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise PvitError(
            f"WORLD_SIZE is {size}, but {missing[0]} is not set. Start the processes with "
            "torchrun or runtime.processes, or unset WORLD_SIZE and RANK."
        )
    import torch
    import torch.distributed as dist

    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    cuda = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    if cuda:
        torch.cuda.set_device(local_rank)
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=TIMEOUT)
    ranks = Ranks(dist.get_rank(), size)
    yield ranks
    ranks.barrier()
    dist.destroy_process_group()
