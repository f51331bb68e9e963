"""The user's own functions that build models. A bundle names them, and never runs one unasked."""

import copy
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pvit.errors import PvitError
from pvit.files import file_digest, fingerprint
from pvit.networks.source import Source
from pvit.networks.spec import NetworkSpec

Factory = Callable[[], nn.Module]
Factories = Mapping[str, Any]
"""By FUNCTION, or by ANYTHING:FUNCTION where several functions have one name."""
# What a bundle from `pvit.fit` may ask for: the user's model, or a function that builds it; and
# the user's transform.
MODEL, TRANSFORM = "model", "transform"


def import_factory(name: str) -> tuple[str, Factory]:
    """The entry of `Factories` for FILE.py:FUNCTION or MODULE:FUNCTION."""
    _, where, function = Source.parse(f"factory/{name}")
    try:
        if not where.endswith(".py"):
            return name, pkgutil.resolve_name(name)
        sys.path.append(str(Path(where).parent))
        return name, runpy.run_path(where)[function]
    except Exception as error:  # The user's file can raise anything.
        raise PvitError(f"The factory {name} cannot be imported: {error!r}") from None


@contextmanager
def seeded() -> Iterator[None]:
    """Every build draws the same values, since a model may keep some outside its state dict."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def call(name: str, factory: Factory) -> nn.Module:
    with seeded():
        model = copy.deepcopy(factory).cpu() if isinstance(factory, nn.Module) else factory()
    if not isinstance(model, nn.Module):
        raise PvitError(f"The factory {name} must return a torch.nn.Module.")
    return model.float()


def code_digest(factory: Factory, model: nn.Module) -> str:
    """Of the user's source files behind a model: the same weights may compute something else."""
    own = [type(part) for part in model.modules() if not type(part).__module__.startswith("torch")]
    functions = [factory, *(kind.forward for kind in own)]
    files = {Path(each.__code__.co_filename) for each in functions if hasattr(each, "__code__")}
    return fingerprint(sorted(file_digest(file) for file in files if file.is_file()))


def _called(name: str, factories: Factories) -> dict[str, Any]:
    return {key: each for key, each in factories.items() if key.rpartition(":")[2] == name}


def candidates(spec: NetworkSpec, factories: Factories) -> list[nn.Module]:
    """What the functions of the spec's name build: those with the spec's code, or else all."""
    function = spec.architecture
    named = _called(function, factories)
    if "code" not in spec.arguments and function == MODEL:  # It was given as an object.
        named = named or {
            k: v for k, v in factories.items() if k not in _called(TRANSFORM, factories)
        }
        if not named:
            raise PvitError(
                "This bundle holds the weights of your own model, but no code. Pass the model, or "
                'a function that builds it: `factories={"model": ...}` or `--factory FILE.py:NAME`.'
            )
    if not named:
        raise PvitError(
            f"This network is built by your own function {function!r}, which is run only if you "
            f"pass it: `--factory FILE.py:{function}`, or `factories=` in Python."
        )
    built = [(factory, call(name, factory)) for name, factory in named.items()]
    same = [pair for pair in built if code_digest(*pair) == spec.arguments.get("code")]
    return [model for _, model in same[:1] or built]


def with_transform(spec: NetworkSpec, factories: Factories) -> NetworkSpec:
    """The spec with the user's transform in its preprocessing, if that needs one."""
    if not spec.preprocessing.transform_mode:
        return spec
    if not (given := _called(TRANSFORM, factories)):
        raise PvitError(
            "This bundle prepares images with your own transform, which is code and is not saved. "
            'Pass it: `factories={"transform": ...}`, or `--factory FILE.py:transform`.'
        )
    bound = spec.preprocessing.with_transform(next(iter(given.values())))
    return spec.model_copy(update={"preprocessing": bound})
