"""The processes that torchrun started, or the only one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

Value = TypeVar("Value")

# The others wait this long while the first rank fits a head or writes a store.
PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def barrier(self) -> None:
        if self.size > 1:
            import torch
            import torch.distributed as dist

            dist.all_reduce(torch.zeros(1))  # `dist.barrier` would go through a GPU.

    def on_first(self, function: Callable[[], Value]) -> Value:
        """Call `function` on the first rank alone, and give every rank its result."""
        if self.size == 1:
            return function()
        import torch
        import torch.distributed as dist

        result: list[Any] = [function() if self.rank == 0 else None]
        dist.broadcast_object_list(result, device=torch.device("cpu"))
        return result[0]


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Outside torchrun this gives one rank, and does not load torch."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1:
        yield Ranks()
        return
    import torch
    import torch.distributed as dist

    cuda = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=PATIENCE)
    ranks = Ranks(dist.get_rank(), size)
    yield ranks
    ranks.barrier()
    dist.destroy_process_group()
