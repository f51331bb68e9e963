"""Turn the arguments of `pipeline init` into settings."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from pipeline.exports import expand_exports
from pvit.detector_names import parse_sum
from pvit.errors import PvitError
from pvit.networks.source import Source, parse_prior
from stages import params
from stages.config import Config
from stages.fetch import DATASETS
from stages.params import Settings


def _located(text: str, root: Path) -> str:
    """A path typed in the current folder, as the workspace in `root` will find it.

    A relative path stays relative, so that a copied project reads its own files.
    """
    typed = Path(text).expanduser()
    if not (text and typed.exists()):
        raise PvitError(f"{text or 'An empty path'} does not exist.")
    path = Path(os.path.normpath(typed.absolute()))
    if path.resolve() != typed.resolve():  # A `..` that follows a link
        path = typed.resolve()
    if path.is_relative_to(root) or (not typed.is_absolute() and path.drive == root.drive):
        path = Path(os.path.relpath(path, root))
    return path.as_posix()


def _source(text: str, root: Path) -> str:
    """A path, or the name of a data set that `pipeline fetch` knows."""
    name = text.removeprefix("datasets/").removesuffix(".tar")
    if name in DATASETS and not Path(text).exists():
        return f"datasets/{name}.tar"
    return _located(text, root)


def _sources(typed: Any, root: Path) -> Any:
    """One path or a list of them. A list of one becomes that path."""
    texts = typed if isinstance(typed, list) else [typed]
    paths = list(dict.fromkeys(_source(str(text), root) for text in texts))
    return paths[0] if len(paths) == 1 else paths


def _model(model: str, root: Path) -> str:
    """LIBRARY/MODEL, where the model may be the user's own file or folder."""
    source = Source.parse(model)
    return str(source._replace(name=_located(source.name, root))) if source.local(Path) else model


def _prior(text: str) -> tuple[str, Settings]:
    name, model, weights = parse_prior(text)
    return name, {"model": model} | ({"weights": weights} if weights else {})


def _by_name(pairs: Sequence[tuple[str, object]], option: str) -> Settings:
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise PvitError(f"Two {option} are named {twice[0]!r}. Tell them apart with NAME=...")
    return dict(pairs)


def _section(settings: Settings, key: str) -> Settings:
    """Empty if it is no section. Validation refuses that later."""
    return section if isinstance(section := settings.get(key), dict) else {}


def _locate_paths(typed: Settings, root: Path) -> None:
    """Rewrite, in place, each path among the settings that the user typed."""
    data, priors = _section(typed, "data"), _section(typed, "priors")
    for sources in (_section(data, "id"), _section(data, "ood")):
        sources |= {name: _sources(paths, root) for name, paths in sources.items()}
    for prior in (_section(priors, name) for name in priors):
        if isinstance(prior.get("model"), str):
            prior["model"] = _model(prior["model"], root)
    files = [(_section(priors, name), key) for name in priors for key in ("weights", "classes")]
    for section, key in [(data, "root"), *files]:
        if isinstance(text := section.get(key), str) and text != "numbers":
            section[key] = _located(text, root)


def _locate_detectors(config: Config, root: Path) -> Settings:
    """The settings that name a detector's file, with its path as the workspace will find it."""
    locate = partial(_located, root=root)
    located: Settings = {}
    if any(name.file for name in config.listed_detectors):
        listed = [str(name.relocated(locate)) for name in config.listed_detectors]
        located["score"] = {"detectors": listed}
    if any(name.file for name in config.bundled_detectors):
        terms = parse_sum(config.bundle.detector, config.networks)
        text = " + ".join(f"{network}/{name.relocated(locate)}" for network, name in terms)
        located["bundle"] = {"detector": text}
    return located


def settle(
    root: Path,
    train: str | Sequence[str] | None = None,
    test: str | Sequence[str] | None = None,
    ood: Sequence[str] = (),
    priors: Sequence[str] = (),
    recipe: str | None = None,
    overrides: Sequence[str] = (),
) -> tuple[Config, str]:
    """The settings of a new workspace in `root`, and the comment that opens its params.yaml."""
    if unnamed := [text for text in ood if "=" not in text]:
        raise PvitError(f"--ood takes NAME=PATH, not {unnamed[0]!r}.")
    settings, comment = params.read_recipe(recipe) if recipe else ({}, "")
    known = {
        name: [paths] if isinstance(paths, str) else list(paths)
        for name, paths in (("train", train), ("test", test))
        if paths
    }
    known = expand_exports(known)
    unknown = _by_name([text.partition("=")[::2] for text in ood], "--ood")
    typed: Settings = {"data": {key: v for key, v in (("id", known), ("ood", unknown)) if v}}
    changes = params.parse_overrides(overrides)
    if not (known or any("id" in _section(each, "data") for each in (settings, changes))):
        example, about = params.read_recipe("digits")
        settings, comment = params.merge(settings, example), f"{comment}\n{about}".strip()
        if settings.get("train", {}).get("trunk") == "scratch":
            settings["image_size"] = 64  # A multiple of the patch size
    # What is typed takes the place of the recipe's images and priors; it does not add to them.
    data = settings.setdefault("data", {})
    if known:
        data.pop("id", None)
    if known or unknown:
        data.pop("ood", None)
        data["near"] = [name for name in data.get("near", []) if name in unknown]
    if priors:
        settings.pop("priors", None)
        typed["priors"] = _by_name([_prior(text) for text in priors], "--prior")
    elif "priors" not in settings:
        settings["priors"] = Config().model_dump()["priors"]
    typed = params.merge(typed, changes)
    _locate_paths(typed, root)
    settings = params.merge(settings, {key: value for key, value in typed.items() if value != {}})
    config = params.validate(settings, root)
    used = set(chain.from_iterable(config.source_paths.values()))
    fetch = [name for name in DATASETS if f"datasets/{name}.tar" in used]
    # DVC does not notice a new order of the priors, so the first is named.
    several = len(config.required_priors) > 1 and not config.optional_priors
    guide = config.train.prior or (config.required_priors[0] if several else None)
    derived = {"data": {"fetch": fetch}, "train": {"prior": guide}}
    derived |= _locate_detectors(config, root)
    return params.validate(params.merge(settings, derived), root), comment
