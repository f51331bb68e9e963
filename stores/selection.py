"""Which of the optional priors a workspace uses, and which prior guides PViT."""

from typing import ClassVar

from pvit.manifest import Manifest

REMEDY = "Run `pipeline precompute-priors`."


class Selection(Manifest):
    FILE: ClassVar[str] = "selection.json"

    priors: list[str]
    """All that are used, the optional ones among them."""
    best: str
    reason: str
    sampled: list[str]
    """The bodies of the priors that ran on the sample, and are not used."""
