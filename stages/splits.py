"""How many images of each class go to each split, and whether there are enough."""

import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

from pvit.calibration import needed
from pvit.errors import PvitError
from pvit.files import fingerprint
from stages.config import Config

_HALF = Fraction(1, 2)


def held_out_shares(config: Config) -> dict[str, float]:
    """The share of each split that is cut from the training images."""
    shares = {"calibration": config.data.calibration_share, "val": config.data.val_share}
    return shares if "test" in config.data.id else shares | {"test": config.data.test_share}


def plan(counts: Mapping[str, int], config: Config) -> dict[str, Counter[str]]:
    """For each class, how many of its `counts` images each held-out split takes.

    A split takes its share of each class rounded down, then one more from the classes with the
    largest remainders until it has its share of the whole. Each class keeps an image for `train`.
    """
    shares = _exact_shares(config)
    quotas = {
        name: Counter({split: int(share * count) for split, share in shares.items()})
        for name, count in counts.items()
    }
    for split, share in shares.items():
        lacking = _rounded(share * sum(counts.values())) - sum(q[split] for q in quotas.values())
        roomy = [name for name, count in counts.items() if count - quotas[name].total() > 1]
        order = {n: (-(share * counts[n] % 1), fingerprint(config.seed, split, n)) for n in roomy}
        for name in sorted(roomy, key=order.__getitem__)[:lacking]:
            quotas[name][split] += 1
    sizes = {split: sum(quota[split] for quota in quotas.values()) for split in shares}
    check_sizes(sizes, sum(counts.values()), len(counts), config)
    return quotas


def check_sizes(sizes: Mapping[str, int], images: int, classes: int, config: Config) -> None:
    """Refuse an empty split, or too few calibration images for the false-alarm rate."""
    shares, rate = _exact_shares(config), config.bundle.false_alarm_rate
    needs = dict.fromkeys(shares, 1) | {"calibration": needed(rate)}
    short = next((split for split, need in needs.items() if sizes[split] < need), None)
    if short is None:
        return
    total = max(images + 1, *(math.ceil((needs[split] - _HALF) / shares[split]) for split in needs))
    total = max(total, classes + sum(needs.values()))
    purpose = f" for a false-alarm rate of {rate:g}" if short == "calibration" else ""
    other = " or bundle.false_alarm_rate" if short == "calibration" else ""
    raise PvitError(
        f"Too few training images: {images:,} leave {sizes[short]} for the {short} split, which "
        f"needs {needs[short]:,}{purpose}. Give at least {total:,} different images, or raise "
        f"data.{short}_share{other}."
    )


def _exact_shares(config: Config) -> dict[str, Fraction]:
    shares = {split: Fraction(str(share)) for split, share in held_out_shares(config).items()}
    if sum(shares.values()) >= 1:
        names = " + ".join(f"data.{split}_share" for split in shares)
        raise PvitError(f"{names} must be below 1, or no images are left to train on.")
    return shares


def _rounded(value: Fraction) -> int:
    return math.floor(value + _HALF)
