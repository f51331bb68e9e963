"""The results in plain sentences. Names stand between backticks."""

from collections.abc import Iterator
from typing import NamedTuple

from stages.report.results import Results, method
from stores.scores import AUTO, GUIDED, Row, Scores


class Finding(NamedTuple):
    claim: str
    evidence: str


class LeftOut(NamedTuple):
    detectors: list[str]
    networks: list[str]
    reason: str


def findings(results: Results) -> Iterator[Finding]:
    """The best detector, and how `auto` and PViT compare with the others."""
    auto, ranking = results.auto, results.ranking
    if auto is None:
        return
    if len(ranking) == 1:
        yield Finding("Only `auto` was scored.", "List others in `score.detectors` to compare.")
        return
    best, second = ranking[:2]
    verb = "shares first place" if best.auroc == second.auroc else "does best"
    yield Finding(
        f"`{method(best)}` {verb}, with a mean AUROC of {best.auroc:.2f}.",
        f"The runner-up is {_with_auroc(second)}. {lead(best, second)}",
    )
    if auto.auroc < best.auroc:
        place = 1 + sum(row.auroc > auto.auroc for row in ranking)
        yield Finding(
            f"`{AUTO}` loses to `{method(best)}`, and ranks {place} of {len(ranking)}.",
            f"{lead(best, auto)} The winner is known only with the OOD sets in hand.",
        )
    elif auto not in (best, second):
        yield Finding(f"`{AUTO}` has the same AUROC.", f"Its mean FPR95 is {auto.fpr95:.2f}.")
    guided, baseline = results.best("pvit", GUIDED), results.best(results.catalog.guide)
    if guided and baseline:
        yield _contest("PViT's guided energy", guided, baseline)
    for network in results.catalog.trained:
        if baseline and (own := results.best(network)) and own != guided:
            yield _contest(f"The best detector on `{network}`", own, baseline)


def lead(first: Row, second: Row) -> str:
    """Whether the lead of `first` in AUROC is outside the two intervals."""
    gap = first.auroc - second.auroc
    if not gap:
        return "Their AUROC is the same."
    size = "under 0.01" if gap < 0.005 else f"{gap:.2f}"
    if first.auroc_low > second.auroc_high:
        return f"The lead of {size} points is outside the 95% intervals."
    return f"The lead of {size} points is inside the 95% intervals, so it may be chance."


def _with_auroc(row: Row) -> str:
    return f"`{method(row)}` with {row.auroc:.2f}"


def _contest(subject: str, own: Row, baseline: Row) -> Finding:
    ahead = own.auroc > baseline.auroc
    verb = "ties with" if own.auroc == baseline.auroc else "beats" if ahead else "loses to"
    return Finding(
        f"{subject} {verb} the best detector on the prior.",
        f"That is {_with_auroc(own)} against {_with_auroc(baseline)}. "
        f"{lead(own, baseline) if ahead else lead(baseline, own)}",
    )


def left_out(scores: Scores) -> list[LeftOut]:
    """The detectors that were not scored, with those that share a reason together."""
    networks: dict[tuple[str, str], list[str]] = {}
    for network, reasons in scores.left_out.items():
        for name, reason in reasons.items():
            networks.setdefault((name, reason), []).append(network)
    groups: dict[tuple[str, ...], LeftOut] = {}
    for (name, reason), where in networks.items():
        shared = reason.removeprefix(f"{name} ")
        groups.setdefault((shared, *where), LeftOut([], where, shared)).detectors.append(name)
    return list(groups.values())
