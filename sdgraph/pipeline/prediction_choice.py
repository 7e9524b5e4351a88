"""Decides whether a model predicts v or eps, from its yaml, its file's header and a test run. It never guesses."""

from __future__ import annotations

from sdgraph._errors import InputError
from sdgraph.formats.spec import Prediction
from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.host.files import file_identity
from sdgraph.models.model import Model
from sdgraph.models.prediction import observed_prediction

_SD2_YAMLS = (
    "--config configs/stable-diffusion/v2-inference-v.yaml for v (the 768 px models), or "
    "--config configs/stable-diffusion/v2-inference.yaml for eps (the 512 px base models)"
)


def chosen_prediction(model: Model, is_configured: bool, in_header: Prediction | None) -> Prediction:
    """`is_configured` says that the spec came from a yaml or a diffusers folder, and not from the weights' shapes."""
    spec = model.spec
    if model.has_v_pred_key:  # only a v model's author adds it, whereas merging tools write "epsilon" by default
        return "v"
    configured = spec.prediction if is_configured else None
    stated = configured or in_header
    if configured and configured == in_header:
        return configured
    is_disputed = bool(configured and in_header)
    if spec.family != "sd2" and not is_disputed:  # the other families were published only as eps models
        return stated or "eps"
    observed = _cached_prediction(model)
    if stated and (observed == stated or (observed is None and not is_disputed)):
        return stated
    if stated is None and (observed or spec.inpainting):  # SD 2's inpainting model was published only as eps
        return observed or "eps"
    if stated is None:
        problem = "doesn't say whether it predicts v or eps, and a test run of its UNet doesn't tell"
    else:
        source = "its scheduler's config" if model.path.is_dir() else "the yaml" if configured else "its header"
        other = "an eps" if stated == "v" else "a v"
        problem = (
            f"{'is marked as' if is_disputed else 'looks like'} {other}-prediction model, but {source} says {stated}"
        )
    raise InputError(f"{model.path} {problem}. The wrong one ruins every picture. {_advice(model)}")


def _advice(model: Model) -> str:
    if model.path.is_dir():
        return "Correct prediction_type in scheduler/scheduler_config.json"
    if model.spec.family == "sd2":
        return f"Pass {_SD2_YAMLS}; or save that yaml beside the file, as {model.path.stem}.yaml"
    return "Leave the yaml out, or correct it: `parameterization` for SD 1.x, and VScaling or EpsScaling for SDXL"


def _cached_prediction(model: Model) -> Prediction | None:
    """Return `observed_prediction`, from the disk cache if possible, since the test run takes seconds."""
    if not model.path.is_file():
        return observed_prediction(model)
    cache, key = DiskCache(), digest(file_identity(model.path), model.spec)
    known = cache.read_json("prediction", key, list)
    if known is None:
        known = [observed_prediction(model)]
        cache.write_json("prediction", key, known, model.path.name)
    return known[0]
