"""The CPU time and the memory that `scan` adds to `detect`, on generated features.

python -m benchmarks.detection.deployment_size [IMAGES]
"""

import sys
import time

import torch

from pvit.bundle.batch import Judged, Scanner
from pvit.bundle.kinds import find_kinds
from pvit.bundle.rows import MAX_KNOWN_ROWS, FeatureRows, Kept

WIDTHS = {"small": 384, "base": 768, "other": 768, "tuned": 384}
CLASSES, KINDS, CALIBRATION_ROWS, BLOCK_ROWS = 20, 5, 1000, 100


@torch.inference_mode()
def run(images: int = 100_000) -> None:
    """A quarter of the batch is of new kinds."""
    torch.manual_seed(0)
    centres = {name: torch.randn(CLASSES + KINDS, width) / 2 for name, width in WIDTHS.items()}

    def rows(count: int, unknown: int = 0) -> FeatureRows:
        kinds = torch.randint(CLASSES, (count,))
        kinds[:unknown] = CLASSES + torch.randint(KINDS, (unknown,))
        features = {n: own[kinds] + torch.randn(count, own.shape[1]) for n, own in centres.items()}
        scores = torch.randn(count).double() - 1.5 * (kinds >= CLASSES)
        return FeatureRows(features, kinds % CLASSES, scores=scores)

    kept, before = Kept(rows(MAX_KNOWN_ROWS), rows(CALIBRATION_ROWS), rows(0)), _peak()
    start, making = time.process_time(), 0.0
    scanner = Scanner(kept)

    def part() -> Judged:
        nonlocal making
        making -= time.process_time()
        block = rows(BLOCK_ROWS, BLOCK_ROWS // 4)
        making += time.process_time()
        return scanner.judge(block)

    batch = Judged.join(part() for _ in range(max(images // BLOCK_ROWS, 1)))
    assert batch is not None
    flagged = scanner.score(batch).p_values <= 0.05
    kinds = find_kinds(batch.rows[flagged], scanner.known)
    print(
        f"{len(flagged):,} images, {sum(WIDTHS.values()):,} features each: "
        f"{time.process_time() - start - making:.0f} core-seconds and {_peak() - before:,.0f} MB "
        f"more; {int(flagged.sum()):,} flagged; groups of {[len(kind) for kind in kinds[:8]]}."
    )


def _peak() -> float:
    """In MB, on Linux."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    run(*map(int, sys.argv[1:]))
