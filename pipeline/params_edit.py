"""Add and change settings in the text of params.yaml, and leave every other line as it is."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode

from pvit.errors import PvitError
from stages import params
from stages.config import Config, Section
from stages.params import PARAMS_FILE, Settings

# The comment that ends a line. A `#` inside quotes or inside a word starts none.
COMMENT = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|[^#]|(?<=\S)#)*+(#.*)""")


class Edit(NamedTuple):
    """`lines` take the place of the lines from `start` up to `stop`."""

    start: int
    stop: int
    lines: list[str]
    indent: str = ""


def completed(text: str, config: Config, changes: Settings) -> str:
    """`text` with every setting of `config` that it lacks, or that `changes` names."""
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    root = YAML(typ="safe", pure=True).compose(text)
    if _is_block(root):
        written = params.parse(text, PARAMS_FILE)
        edits = list(_edits(lines, root, len(lines), config, written, changes))
    else:
        edits = [Edit(0, len(lines), [*_comments(lines), *params.render(config).splitlines()])]
    if not edits:
        return text
    # Where several add lines at one place, those of the innermost section come first.
    edits.sort(key=lambda edit: (edit.start, edit.stop, -len(edit.indent)))
    for edit in reversed(edits):
        lines[edit.start : edit.stop] = edit.lines
    result = ("\r\n" if "\r\n" in text else "\n").join([*lines, ""])
    if not _holds(result, config):
        raise PvitError(
            f"{PARAMS_FILE} cannot be edited without changing other settings. Write out its YAML "
            "anchors and aliases, and run the command again."
        )
    return result


def _holds(text: str, config: Config) -> bool:
    try:
        found = params.validate(params.parse(text, PARAMS_FILE), config.workspace.root)
    except PvitError:
        return False
    return found.model_dump() == config.model_dump()


def _edits(
    lines: list[str], node: MappingNode, end: int, wanted: Any, written: Any, changes: Settings
) -> Iterator[Edit]:
    """For a section or dict, `wanted`, that `node` holds as `written` above the line `end`."""
    indent, written = " " * node.value[0][0].start_mark.column, _by_name(written)
    limits = [*(key.start_mark.line for key, _ in node.value[1:]), end]
    entries = {
        key.value: (key.start_mark.line, _before_comments(lines, limit), inner)
        for (key, inner), limit in zip(node.value, limits, strict=True)
    }
    # A new setting follows the one that it follows in a new file, or else the section's last.
    place = _before_comments(lines, end)
    for name, value in dict(wanted).items():
        outdated = name in changes or name not in written or _lacks(written[name], value)
        new = list(params.value_lines(name, value, indent))
        if name not in entries:
            about = (
                params.comment_lines(wanted, name, indent) if isinstance(wanted, Section) else ()
            )
            if outdated:
                yield Edit(place, place, [*about, *new], indent)
            continue
        start, place, inner = entries[name]
        is_alias = inner.start_mark.line < start
        if _is_block(inner) and not is_alias and changes.get(name) != {}:
            yield from _edits(lines, inner, place, value, written[name], changes.get(name, {}))
        elif outdated:
            new[0] = "  ".join([new[0], *_comments(lines[start : start + 1])])
            above = [indent + comment for comment in _comments(lines[start + 1 : place])]
            yield Edit(start, place, [*above, *new], indent)


def _is_block(node: Any) -> bool:
    return isinstance(node, MappingNode) and not node.flow_style


def _by_name(written: dict[Any, Any]) -> Settings:
    """YAML reads a name such as 2024 as a number."""
    return {str(name): value for name, value in written.items()}


def _lacks(written: Any, wanted: Any) -> bool:
    if not isinstance(wanted, Section | dict):
        return False
    named = _by_name(written)
    return any(key not in named or _lacks(named[key], value) for key, value in dict(wanted).items())


def _before_comments(lines: list[str], end: int) -> int:
    """The first of the comments and blank lines that lie just above the line `end`."""
    while lines[end - 1].strip()[:1] in ("", "#"):
        end -= 1
    return end


def _comments(lines: list[str]) -> list[str]:
    return [found[1] for line in lines if (found := COMMENT.match(line))]
