"""Lets settings and specs gain fields without making users' stored work stale."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class Added:
    """Marks a field that an earlier release lacked, as in `Annotated[bool, Added(was=False)]`."""

    was: Any
    """The value at which pvit behaves as it did before the field existed."""


def stable_dump(model: BaseModel, exclude: set[str] | None = None) -> dict[str, Any]:
    """The model as JSON for a fingerprint: without added fields that keep the old behaviour."""
    dump = model.model_dump(mode="json", exclude=exclude)
    for name in list(dump):
        value, marks = getattr(model, name), type(model).model_fields[name].metadata
        if Added(was=value) in marks:
            del dump[name]
        elif isinstance(value, BaseModel):
            dump[name] = stable_dump(value)
    return dump
