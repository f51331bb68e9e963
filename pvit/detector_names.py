"""A detector as text, such as `knn(k=5)` or `mine.py:Nearness(power=2)`. It needs no torch."""

import ast
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from pvit.errors import PvitError

PYTORCH_OOD = "pytorch-ood"
OWN = "own"
"""Stands for the file in a bundle, which stores no path."""

_FORM = re.compile(
    rf"(?:(?P<source>{PYTORCH_OOD}|{OWN}|.+?\.py):)?(?P<name>\w[\w+-]*)\s*(?P<call>\(.*)?"
)


class DetectorName(NamedTuple):
    source: str
    """Empty for a detector of pvit's. Else `pytorch-ood`, `own`, or the path of a Python file."""
    name: str
    settings: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Settings are read as Python literals, and never run."""
        if not (text.isprintable() and (match := _FORM.fullmatch(text.strip()))):
            raise PvitError(
                f"{text!r} names no detector. Write NAME, FILE.py:CLASS or pytorch-ood:CLASS, "
                "with any settings in brackets, as in knn(k=5)."
            )
        try:
            settings = _settings(match["call"] or "()")
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise PvitError(
                f"The settings in {text!r} must be KEY=VALUE, as in knn(k=5). A value is a number, "
                "quoted text, True, False, None, or a list of those."
            ) from None
        return cls(match["source"] or "", match["name"], settings)

    def __str__(self) -> str:
        """One spelling, whatever the spaces and the order of the settings were."""
        settings = ", ".join(f"{key}={self.settings[key]!r}" for key in sorted(self.settings))
        source = f"{self.source}:" if self.source else ""
        return f"{source}{self.name}({settings})" if settings else f"{source}{self.name}"

    @property
    def file(self) -> str | None:
        return self.source if self.source.endswith(".py") else None

    def relocated(self, locate: Callable[[str], str]) -> Self:
        """With `locate(path)` in place of the file's path, if it has one."""
        return self._replace(source=locate(self.source)) if self.file else self


def _settings(brackets: str) -> dict[str, Any]:
    call = ast.parse(f"f{brackets}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
        raise ValueError(brackets)
    settings = {each.arg: ast.literal_eval(each.value) for each in call.keywords if each.arg}
    # The second test refuses values such as 1e999, whose text cannot be read again.
    if len(settings) != len(call.keywords) or ast.literal_eval(repr(settings)) != settings:
        raise ValueError(brackets)
    return settings


def parse_list(items: Iterable[str]) -> list[DetectorName]:
    """YAML cuts `[gen(gamma=1, top=5)]` at the comma, so such pieces are joined again."""
    texts: list[str] = []
    for item in items:
        if texts and texts[-1].count("(") > texts[-1].count(")"):
            texts[-1] += f", {item}"
        else:
            texts.append(item)
    return [DetectorName.parse(text) for text in texts]


def parse_sum(text: str, networks: Sequence[str]) -> list[tuple[str, DetectorName]]:
    """The network and the detector of each term in NETWORK/DETECTOR + NETWORK/DETECTOR."""
    # A plus can also belong to a name, a path or a number: rmds++, c++/mine.py, 1e+3.
    starts = "|".join(map(re.escape, networks))
    terms = []
    for part in re.split(rf"\s+\+\s*(?=[\w.-]+/)|\+\s*(?=(?:{starts})/)", text.strip()):
        network, _, detector = part.partition("/")
        if network not in networks or not detector:
            raise PvitError(
                f"bundle.detector is `auto` or NETWORK/DETECTOR, with NETWORK one of "
                f"{', '.join(networks)}; not {part!r}."
            )
        terms.append((network, DetectorName.parse(detector)))
    return terms
