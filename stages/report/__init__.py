"""The `report` stage: one self-contained HTML page, and its table as Markdown and LaTeX."""

import logging
from importlib.metadata import version
from pathlib import Path

from pvit.files import fingerprint, write_text
from stages.common.catalog import Catalog
from stages.common.scores import current_scores
from stages.config import Config
from stages.report.results import Results
from stages.report.table import latex, markdown

log = logging.getLogger(__name__)


def run(config: Config) -> Path:
    """Write the report unless it is current, and give its path."""
    catalog, workspace = Catalog(config), config.workspace
    results = Results(catalog, current_scores(catalog))
    target, inputs = workspace.results / "report.html", _inputs(results)
    earlier = target.read_bytes().decode(errors="replace") if target.is_file() else ""
    if earlier == _sealed(earlier.rpartition("\n")[0], inputs):
        log.info("The report is current.")
    else:
        from stages.report.page import render

        write_text(target, _sealed(render(results), inputs), workspace.work)
    write_text(workspace.results / "table.md", markdown(results.scores), workspace.work)
    write_text(workspace.results / "table.tex", latex(results.scores), workspace.work)
    return target


def _inputs(results: Results) -> str:
    rate = results.config.bundle.false_alarm_rate
    return fingerprint(results.scores.sealed(), results.curves, rate, version("pvit"))


def _sealed(page: str, inputs: str) -> str:
    """The page, and a last line with the fingerprint of its text and its inputs."""
    return f"{page}\n<!-- {fingerprint(page, inputs)} -->"
