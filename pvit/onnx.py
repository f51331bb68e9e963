"""A bundle as one ONNX graph, from uint8 pixels to class, score, p-value and confidence."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pvit.bundle.detecting import Bundle, confidences, nan_unless_finite
from pvit.bundle.format import BundleManifest
from pvit.bundle.lessons import answer
from pvit.bundle.loading import load
from pvit.calibration import p_values
from pvit.errors import PvitError
from pvit.files import replacing
from pvit.networks.factories import Factories

OUTPUTS = ["class", "score", "p_value"]
# Protocol Buffers end at 2 GiB. The rest is room for the graph.
MAX_BYTES = 2**31 - 2**25


class _Graph(nn.Module):
    """Takes uint8 images (N, H, W, 3) for each of the networks' preprocessings."""

    calibration: Tensor

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.group, self.detector, self.lessons = bundle.group, bundle.detector, bundle.lessons
        self.classifier = bundle.manifest.choice.classifier
        self.confidence = bundle.manifest.confidence
        self.register_buffer("calibration", bundle.calibration)

    def forward(self, images: list[Tensor]) -> tuple[Tensor, ...]:
        outputs = self.group(dict(zip(self.group.preprocessings, images, strict=True)))
        scores = nan_unless_finite(self.detector(outputs), outputs)
        logits = outputs[self.classifier].logits
        features = {name: own.features for name, own in outputs.items()}
        answers = answer(self.lessons, features, scores, logits.argmax(dim=1))
        results = answers.labels, answers.scores, p_values(self.calibration, answers.scores)
        return (
            (*results, confidences(self.confidence, logits, answers))
            if self.confidence
            else results
        )


def export(
    path: str | os.PathLike[str], target: str | os.PathLike[str], factories: Factories | None = None
) -> None:
    """Write the bundle at `path` as one float32 file, once ONNX Runtime agrees with PyTorch."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise PvitError("Export to ONNX needs pvit's `onnx` extra: install it.")
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    manifest = BundleManifest.open(Path(path))
    specs = (manifest.network(Path(path), name).spec for name in manifest.networks)
    if any(spec.preprocessing.transform_mode for spec in specs):
        raise PvitError(
            "This bundle prepares images with your own Python function, which ONNX cannot hold. "
            "Fit it with a transform of torchvision's Resize, CenterCrop, ToTensor and Normalize."
        )
    bundle = load(path, "cpu", "float32", factories, "torch")
    graph, wanted = _Graph(bundle).eval(), bundle.group.preprocessings
    if sum(tensor.nbytes for tensor in (*graph.parameters(), *graph.buffers())) > MAX_BYTES:
        raise PvitError("This bundle is past the 2 GiB of an ONNX file. Lower score.bank_size.")
    names = ["images"] if len(wanted) == 1 else [f"images_{n}" for n in range(len(wanted))]
    batch = torch.export.Dim("batch")
    try:
        with _quiet():
            program = torch.onnx.export(
                graph,
                (_noise(bundle, 2),),
                input_names=names,
                output_names=[*OUTPUTS, "confidence"] if graph.confidence else OUTPUTS,
                dynamic_shapes=([{0: batch}] * len(names),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise PvitError(f"PyTorch cannot export these networks: {_cause(error)}") from error
    assert program is not None
    # The exporter notes each node's source file, with its path on this machine.
    ClearMetadataAndDocStringPass()(program.model)
    metadata = {
        "classes": bundle.classes,
        "preprocessing": {
            name: each.model_dump(exclude={"mean", "std", "bgr"})
            for name, each in zip(names, wanted, strict=True)
        },
        "false_alarm_rate": bundle.manifest.false_alarm_rate,
        "calibration_images": bundle.manifest.calibration_images,
        "detector": bundle.manifest.choice.formula,
    }
    program.model.metadata_props.update({key: json.dumps(each) for key, each in metadata.items()})
    with replacing(Path(target)) as file:
        file.write_bytes(program.model_proto.SerializeToString())
        _check(file, graph, dict(zip(names, _noise(bundle, 3), strict=True)))


def _noise(bundle: Bundle, rows: int) -> list[Tensor]:
    random = np.random.default_rng(0)
    shapes = [(rows, each.size, each.size, 3) for each in bundle.group.preprocessings]
    return [torch.from_numpy(random.integers(0, 256, shape, np.uint8)) for shape in shapes]


@torch.inference_mode()
def _check(file: Path, graph: _Graph, images: dict[str, Tensor]) -> None:
    """Compare the scores at another batch size than the one that was traced."""
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        (scores,) = session.run(["score"], {name: each.numpy() for name, each in images.items()})
    except Exception as error:  # ONNX Runtime's errors have no common type.
        raise PvitError(f"ONNX Runtime cannot run the exported graph: {_cause(error)}") from error
    expected, spread = graph(list(images.values()))[1].numpy(), float(graph.calibration.std())
    if not np.allclose(scores, expected, rtol=1e-2, atol=1e-2 * spread, equal_nan=True):
        raise PvitError(f"The exported graph scores {scores} where PyTorch scores {expected}.")


def _cause(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, which a user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
