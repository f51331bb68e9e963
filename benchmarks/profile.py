"""Where the time goes, by kind of operator, beside the least that the arithmetic could take."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import pvit
from benchmarks import detectors, precompute, training
from benchmarks.harness import Options, seconds, write_photos
from pvit.hardware import Hardware

# The images that go from files to a store.
STORED = {"vit_base_patch16_224": 64, "resnet50": 256}
COLUMNS = (*STORED, "paper epoch", "detect, 64 images", "knn", "nnguide")

# An operator is of the first kind whose pattern its name holds.
KINDS = {
    "matrix products": r"mm_?$|conv",
    "attention": r"attention",
    "GELU and layer norm": r"gelu|layer_norm",
    "choosing neighbours": r"topk|gather|amax|index_select",
    "copies, sums and other operators": r"",
}

# torch counts the arithmetic of attention on GPUs only.
CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda *shapes, **_: sdpa_flop_count(*shapes[:3])
    ),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4])
    ),
}


def run(options: Options) -> Iterator[tuple[Any, ...]]:
    """The networks run in torch, since its profiler cannot see into OpenVINO."""
    networks, searches = options.hardware, Hardware.choose(options.device)
    bundle = pvit.load(options.bundle, options.device, options.precision, backend="torch")
    photos = sorted(write_photos(options.folder / "64", 64, (500, 375)).glob("*/*"))
    search = partial(detectors.fit_and_score, *detectors.generate(options))
    columns = [
        *(measure(_files_to_store(options, architecture), networks) for architecture in STORED),
        measure(training.epochs(options)[2], networks),
        measure(partial(bundle.detect, photos), networks),
        measure(partial(search, "knn"), searches),
        measure(partial(search, "nnguide"), searches),
    ]
    for row in columns[0]:
        yield row, *(column[row] for column in columns)


def _files_to_store(options: Options, architecture: str) -> Callable[[], None]:
    weights, photos = precompute.write_inputs(
        options, architecture, options.count(STORED[architecture])
    )
    return partial(precompute.store, options, architecture, weights, photos, "torch")


def measure(work: Callable[[], object], hardware: Hardware) -> dict[str, float]:
    """One run counts the arithmetic and warms up; the next is timed.

    The profiler could count too, but the shapes that it then records fragment the heap, which
    slows the work by a third.
    """
    with FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION) as counter:
        work()
    with torch.profiler.profile() as profiler:
        whole = seconds(work)
    figures = dict.fromkeys(KINDS, 0.0)
    for event in profiler.key_averages():
        if event.key.startswith("aten::"):
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))
            on_cpu = hardware.device.type == "cpu"
            figures[kind] += 1e-6 * (
                event.self_cpu_time_total if on_cpu else event.self_device_time_total
            )
    arithmetic, peak = counter.get_total_flops(), _peak(hardware)
    return figures | {
        "outside operators": whole - sum(figures.values()),
        "in all": whole,
        "the arithmetic at the peak": arithmetic / peak,
        "the arithmetic, in TFLOP": arithmetic / 1e12,
        "the peak, in GFLOP/s": peak / 1e9,
    }


def _peak(hardware: Hardware) -> float:
    """The operations a second in the quickest of 50 large matrix products."""
    side = 2048 if hardware.device.type == "cpu" else 8192
    first, second, product = torch.randn(3, side, side).to(hardware.device, hardware.dtype)
    multiply = partial(torch.mm, first, second, out=product)
    return 2 * side**3 / min(seconds(multiply) for _ in range(50))
