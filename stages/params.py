"""Settings as text: params.yaml, recipes and KEY=VALUE overrides."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from pvit.errors import PvitError
from stages.config import Config, Section

PARAMS_FILE = "params.yaml"
RECIPES = Path(__file__).parent / "recipes"
MAX_BYTES = 2**20
MAX_VALUES = 200_000

Settings = dict[str, Any]


def parse(text: str | bytes, origin: str) -> Any:
    """YAML 1.2, as DVC reads it: 1e-3 is a number, and `no` is text."""
    if len(text) > MAX_BYTES:
        raise PvitError(f"{origin} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    try:
        parsed = YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}," if mark else ""
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise PvitError(f"{origin}{where} is not valid YAML: {cause}") from None
    values = [parsed]
    for value in values:  # Aliases let a small file stand for a huge one.
        values += value.values() if isinstance(value, dict) else ()
        values += value if isinstance(value, list) else ()
        if len(values) > MAX_VALUES:
            raise PvitError(f"{origin} holds more than the limit of {MAX_VALUES:,} values.")
    return parsed


def read_settings(path: Path) -> Settings:
    with path.open("rb") as stream:
        settings = parse(stream.read(MAX_BYTES + 1), path.name) or {}
    if not isinstance(settings, dict):
        raise PvitError(f"{path.name} must hold `key: value` lines.")
    return settings


def merge(base: Settings, changes: Settings) -> Settings:
    """`base` with `changes`, section by section."""
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and value and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if nested else value
    return merged


def parse_overrides(overrides: Sequence[str]) -> Settings:
    """`train.epochs=2` becomes {"train": {"epochs": 2}}."""
    settings: Settings = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise PvitError(f"--set takes KEY=VALUE, not {override!r}.")
        # A path may hold " #" or ": ", which mean something else in YAML.
        literal = (" #" in text or ": " in text) and not text.startswith(("[", "{", "'", '"'))
        value: Any = text if literal else parse(text, f"--set {key}")
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        settings = merge(settings, value)
    return settings


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def read_recipe(name: str) -> tuple[Settings, str]:
    """A recipe's settings, over those of the one that it `extends`, and its opening comment."""
    if name not in recipe_names():
        raise PvitError(f"There is no recipe {name!r}. Choose from {', '.join(recipe_names())}.")
    path = RECIPES / f"{name}.yaml"
    settings = read_settings(path)
    if parent := settings.pop("extends", None):
        settings = merge(read_recipe(parent)[0], settings)
    return settings, path.read_text(encoding="utf-8").partition("\n\n")[0]


def validate(settings: Settings, root: Path) -> Config:
    try:
        return Config.model_validate(settings).at(root)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(str(part) for part in error["loc"] if part != "[key]")
        cause = error["msg"].removeprefix("Value error, ")
        if error["type"] in ("dict_type", "model_type") and error["input"] is None:
            cause = "it is empty. Write {} for none."
        raise PvitError(f"Bad setting{f' {key}' if key else ''}: {cause}") from None


def load(root: Path = Path(), overrides: Sequence[str] = ()) -> Config:
    """The settings of the workspace in `root`."""
    if not (root / PARAMS_FILE).is_file():
        raise PvitError(
            f"There is no {PARAMS_FILE} in {root.absolute()}. Change to a workspace, or make one "
            "with `pipeline init DIR`."
        )
    settings = merge(read_settings(root / PARAMS_FILE), parse_overrides(overrides))
    return validate(settings, root).at(root, has_overrides=bool(overrides))


def render(config: Config) -> str:
    """Every setting as YAML, each below its description."""
    return "\n".join(_section_lines(config, "")).strip() + "\n"


def _section_lines(section: Section, indent: str) -> Iterator[str]:
    for key, value in section:
        yield from comment_lines(section, key, indent)
        yield from value_lines(key, value, indent)


def comment_lines(section: Section, key: str, indent: str) -> Iterator[str]:
    if not indent:
        yield ""
    text = " ".join((type(section).model_fields[key].description or "").split())
    prefix = f"{indent}# "
    yield from textwrap.wrap(text, 100, initial_indent=prefix, subsequent_indent=prefix)


def value_lines(name: str, value: Any, indent: str) -> Iterator[str]:
    key = name if parse(name, name) == name else json.dumps(name)
    if isinstance(value, Section):
        yield f"{indent}{key}:"
        yield from _section_lines(value, indent + "  ")
    elif isinstance(value, dict) and value:
        yield f"{indent}{key}:"
        for inner_name, inner in value.items():
            yield from value_lines(inner_name, inner, indent + "  ")
    else:
        yield f"{indent}{key}: {json.dumps(value, ensure_ascii=False)}"
