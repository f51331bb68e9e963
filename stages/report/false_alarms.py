"""The report's section on false alarms: the threshold, the rate by class, and the groups."""

from typing import NamedTuple

from pvit.bundle.format import FalseAlarms
from pvit.fitting.threshold import Calibrated
from stages.common.groups import describe, training_groups
from stages.common.pages import thumbnail
from stages.common.scores import threshold_of
from stages.report.galleries import SIDE
from stages.report.results import Results
from stores.shards import Group

CLASSES_SHOWN = 30
GROUPS_SHOWN = 5
IMAGES_SHOWN = 6


class Section(NamedTuple):
    calibrated: Calibrated
    classes: list[tuple[str, FalseAlarms]]
    """Those with the most evidence of a high rate first."""
    groups_found: str
    largest: list[tuple[Group, list[tuple[str, str]]]]
    """Each with the paths and thumbnails of its first images."""


def section(results: Results) -> Section:
    calibrated = threshold_of(results.catalog, results.scores)
    groups = training_groups(results.config)

    def pictures(group: Group) -> list[tuple[str, str]]:
        images = map(results.catalog.split(group.split).image, group.rows[:IMAGES_SHOWN])
        return [(path, thumbnail(data, SIDE)) for path, _, data in images]

    classes = sorted(calibrated.by_class.items(), key=lambda item: -item[1].low)[:CLASSES_SHOWN]
    largest = [(group, pictures(group)) for group in groups[:GROUPS_SHOWN]]
    return Section(calibrated, classes, describe(groups), largest)
