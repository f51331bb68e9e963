"""Cut the training images into splits: seeded, stratified, and with each group in one split."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from pvit.calibration import needed
from pvit.errors import PvitError
from pvit.files import fingerprint

USUAL_SHARE = 0.1
# With fewer, one bundle's true false-alarm rate is too often twice the chosen one.
STEADY_CALIBRATION = 45
# A class with no more groups than this is the last to give one up.
TINY_CLASS = 3
_NONE = Fraction(0)


@dataclass(frozen=True)
class Splitter:
    """Sizes count groups, and an image with no copy is a group of one."""

    shares: Mapping[str, float | None]
    """Of each held-out split. For `calibration`, None adapts it to the number of images."""
    false_alarm_rate: float
    seed: int

    def sizes(self, groups: int, classes: int) -> dict[str, int]:
        """Each held-out split's share, moved as far as the rate needs. Each class keeps a group."""
        shares = self._exact_shares()
        least = {n: needed(self.false_alarm_rate) if n == "calibration" else 1 for n in shares}
        if (lacking := classes + sum(least.values()) - groups) > 0:
            raise PvitError(
                f"Too few training images for a false-alarm rate of {self.false_alarm_rate:g}: "
                f"add at least {lacking:,} different ones, or raise the rate."
            )
        # What `calibration` needs beyond its share comes out of all the other splits.
        extra = least.get("calibration", 0) - _rounded(shares.get("calibration", _NONE) * groups)
        rest = groups - max(0, extra)
        sizes = {name: max(_rounded(share * rest), least[name]) for name, share in shares.items()}
        if self.shares.get("calibration", 0) is None:
            sizes["calibration"] = max(sizes["calibration"], min(STEADY_CALIBRATION, groups // 4))
        for name in reversed(sizes):
            excess = max(0, sum(sizes.values()) + classes - groups)
            sizes[name] = max(least[name], sizes[name] - excess)
        return sizes

    def quotas(self, counts: Mapping[str, int]) -> dict[str, Counter[str]]:
        """For each class, how many of its `counts` groups each held-out split takes.

        A split takes its share of each class rounded down, then one more from the classes with the
        largest remainders until it has its size.
        """
        total = sum(counts.values())
        sizes = self.sizes(total, len(counts))
        shares = {
            split: share
            if _rounded(share * total) == sizes[split]
            else Fraction(sizes[split], total)
            for split, share in self._exact_shares().items()
        }
        quotas: dict[str, Counter[str]] = {name: Counter() for name in counts}

        def room(name: str) -> int:
            return counts[name] - quotas[name].total() - 1

        for split, share in shares.items():
            for name, count in counts.items():
                quotas[name][split] = min(int(share * count), room(name))
        for split, share in shares.items():
            order = {
                n: (count <= TINY_CLASS, -(share * count % 1), fingerprint(self.seed, split, n))
                for n, count in counts.items()
            }
            while lacking := sizes[split] - sum(quota[split] for quota in quotas.values()):
                for name in sorted(filter(room, counts), key=order.__getitem__)[:lacking]:
                    quotas[name][split] += 1
        return quotas

    def assign(
        self, groups: np.ndarray, labels: Sequence[str], train_only: np.ndarray
    ) -> dict[int, str]:
        """The split of each group. Groups are dealt out in the order of their numbers.

        A group is filed under its most common class. It stays in `train` if it has a `train_only`
        image, if it is most of a class, or if a class would have no image there without it.
        """
        members = Counter(zip(groups.tolist(), labels, strict=True))
        class_sizes, kept = Counter(labels), set(groups[train_only].tolist())
        kept |= {group for (group, name), n in members.items() if n > max(1, class_sizes[name] / 2)}
        filed: dict[int, str] = {}
        largest: dict[str, int] = {}
        for (group, name), _ in members.most_common():
            filed.setdefault(group, name)
            largest.setdefault(name, group)
        dealt = {name for group, name in filed.items() if group not in kept}
        kept |= {group for name, group in largest.items() if name not in dealt}
        quotas = self.quotas(Counter(name for group, name in filed.items() if group not in kept))
        splits = dict.fromkeys(filed, "train")
        for group in sorted(filed.keys() - kept):
            splits[group] = next(quotas[filed[group]].elements(), "train")
            quotas[filed[group]][splits[group]] -= 1
        return splits

    def _exact_shares(self) -> dict[str, Fraction]:
        shares = {name: Fraction(str(share or USUAL_SHARE)) for name, share in self.shares.items()}
        if sum(shares.values()) >= 1:
            names = " + ".join(f"data.{name}_share" for name in shares)
            raise PvitError(f"{names} must be below 1, or no images are left to train on.")
        return shares


def _rounded(value: Fraction) -> int:
    return math.floor(value + Fraction(1, 2))
