"""What a trainer wrote in a safetensors file's header about how the model must be sampled."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from sdgraph._errors import InputError

from .spec import Prediction
from .weight_files import metadata

_PREDICTIONS: dict[str, Prediction] = {"v": "v", "v_prediction": "v", "epsilon": "eps", "eps": "eps"}
_ARCHITECTURES: dict[str, Prediction] = {"stable-diffusion-v2-768-v": "v", "stable-diffusion-v2-512": "eps"}


class HeaderMarks(NamedTuple):
    prediction: Prediction | None = None
    zero_snr: bool = False


def header_marks(path: Path) -> HeaderMarks:
    """The `modelspec.` keys are those of Stability's model spec, and the `ss_` keys are kohya's trainer's."""
    header = {key: str(value).strip().lower() for key, value in metadata(path).items()}
    named = header.get("modelspec.prediction_type", "").replace("-", "_")
    if named not in (*_PREDICTIONS, "", "none"):
        raise InputError(f"{path} is marked as predicting {named!r:.40}, which is not supported; only v and eps are")
    prediction = _PREDICTIONS.get(named) or _ARCHITECTURES.get(header.get("modelspec.architecture", ""))
    if prediction is None and header.get("ss_v_parameterization") == "true":
        prediction = "v"
    return HeaderMarks(prediction, header.get("ss_zero_terminal_snr") == "true")
