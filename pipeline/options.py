"""The option that every command in a workspace takes."""

from typing import Annotated

from typer import Option

Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting of params.yaml.")
]
