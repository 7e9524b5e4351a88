"""A ControlNet's options: its preprocessor, its mode and its union type, by our names and by A1111's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from sdgraph._errors import InputError

from .extras import require
from .fields import UnknownNameError, check_range

# Our names, and the labels in A1111's ControlNet extension. Its API also takes a mode's index.
MODES = {"balanced": "Balanced", "prompt": "My prompt is more important", "control": "ControlNet is more important"}
RESIZES = {"stretch": "Just Resize", "crop": "Crop and Resize", "fill": "Resize and Fill"}
# These are in the order of a union ControlNet's task embeddings. Only the ProMax model has the last two.
UNION_TYPES = {
    "openpose": "OpenPose",
    "depth": "Depth",
    "soft_edge": "Soft Edge",
    "hard_edge": "Hard Edge",
    "normal": "Normal Map",
    "segmentation": "Segmentation",
    "tile": "Tile",
    "inpaint": "Inpaint",
}
RESOLUTIONS = (64, 4096)
A1111_RESOLUTION = 512
_OLD_RESIZE_LABELS = {
    **dict.fromkeys(("Inner Fit (Scale to Fit)", "Scale to Fit (Inner Fit)"), "crop"),
    **dict.fromkeys(("Outer Fit (Shrink to Fit)", "Envelope (Outer Fit)"), "fill"),
}


class ControlOptions(NamedTuple):
    """Each field is the setting of that name with `control_` in front."""

    preprocessor: str = "auto"  # as `parse_preprocessor` returns it
    resolution: int = 0  # the shorter side at which the preprocessor runs; 0 is the picture's own size
    mode: str = "balanced"
    type: str = "auto"
    resize: str = "stretch"
    mask: Image.Image | None = None


class Number(NamedTuple):
    """A preprocessor's parameter, with the default and the limits of A1111's slider."""

    name: str
    default: float
    low: float
    high: float


class Preprocessor(NamedTuple):
    union_type: str | None = None
    package: str | None = None  # the module that it needs
    numbers: tuple[Number, ...] = ()
    a1111_names: tuple[str, ...] = ()  # all of A1111's, unless ours is the only one; the first is its menu's label


_AUX = "controlnet_aux"
# The numbers have the names of controlnet_aux's keywords. LeReS cuts off the nearest and the farthest percent of the
# depths, and M-LSD has thresholds for a line's score and its length.
_LERES = (Number("thr_a", 0, 0, 100), Number("thr_b", 0, 0, 100))
PREPROCESSORS = {
    "none": Preprocessor(),
    "canny": Preprocessor("hard_edge", "cv2", (Number("low", 100, 1, 255), Number("high", 200, 1, 255))),
    "tile": Preprocessor("tile", None, (Number("rate", 1, 1, 8),), ("tile_resample",)),
    "inpaint": Preprocessor("inpaint", a1111_names=("inpaint_global_harmonious", "inpaint_only")),
    "invert": Preprocessor(a1111_names=("invert (from white bg & black line)",)),
    "depth_midas": Preprocessor("depth", _AUX, a1111_names=("depth_midas", "depth")),
    "depth_zoe": Preprocessor("depth", _AUX),
    "depth_leres": Preprocessor("depth", _AUX, _LERES),
    "depth_leres++": Preprocessor("depth", _AUX, _LERES),
    "lineart_realistic": Preprocessor("hard_edge", _AUX, a1111_names=("lineart_realistic", "lineart")),
    "lineart_coarse": Preprocessor("hard_edge", _AUX),
    "lineart_anime": Preprocessor("hard_edge", _AUX),
    "mlsd": Preprocessor("hard_edge", _AUX, (Number("thr_v", 0.1, 0.01, 2), Number("thr_d", 0.1, 0.01, 20))),
    "normal_bae": Preprocessor("normal", _AUX),
    **{f"openpose{part}": Preprocessor("openpose", _AUX) for part in ("", "_face", "_faceonly", "_full", "_hand")},
    "scribble_hed": Preprocessor("soft_edge", _AUX),
    "scribble_pidinet": Preprocessor("soft_edge", _AUX, a1111_names=("scribble_pidinet", "pidinet_scribble")),
    "softedge_hed": Preprocessor("soft_edge", _AUX, a1111_names=("softedge_hed", "hed")),
    "softedge_hedsafe": Preprocessor("soft_edge", _AUX, a1111_names=("softedge_hedsafe", "hed_safe")),
    "softedge_pidinet": Preprocessor("soft_edge", _AUX, a1111_names=("softedge_pidinet", "pidinet")),
    "softedge_pidsafe": Preprocessor("soft_edge", _AUX, a1111_names=("softedge_pidisafe", "pidinet_safe")),
}
LABELS = {name: (*one.a1111_names, name)[0] for name, one in PREPROCESSORS.items()}
_PREPROCESSOR_NAMES = {text: name for name, one in PREPROCESSORS.items() for text in (name, *one.a1111_names)}


def parse_preprocessor(value: Any) -> str:
    """Check a text such as "canny" or "canny:50,150". Return it with our name, and with all of its numbers."""
    label, _, listed = str(value).strip().partition(":")
    if label == "auto" and not listed:
        return label
    name = _preprocessor_named(label, "--control_preprocessor")
    wanted = PREPROCESSORS[name].numbers
    try:
        given = [float(text) for text in listed.split(",") if listed]
    except ValueError:
        given = None
    if given is None or len(given) > len(wanted):
        form = f"{name}:{','.join(f'{number.default:g}' for number in wanted)}" if wanted else name
        raise InputError(f"--control_preprocessor {value!r:.80} must have the form {form}")
    values = given + [number.default for number in wanted[len(given) :]]
    for number, one in zip(wanted, values, strict=True):
        check_range(f"{name}'s {number.name}", one, number.low, number.high, integer=False)
    if package := PREPROCESSORS[name].package:
        require(package, f"the {name} preprocessor")
    return f"{name}:{','.join(f'{one:g}' for one in values)}" if values else name


def split_preprocessor(text: str) -> tuple[str, list[float]]:
    """Return the name and the numbers in a result of `parse_preprocessor`. "auto" prepares nothing."""
    name, _, listed = text.partition(":")
    return "none" if name == "auto" else name, [float(number) for number in listed.split(",") if listed]


def chosen_preprocessors(
    units: Sequence[ControlOptions | None], controlnets: Sequence[str], has_mask: bool
) -> tuple[str, ...] | None:
    """Return the setting `control_preprocessor` for these ControlNets. `has_mask` is whether img2img has a mask.

    "auto" becomes "inpaint" for an inpaint ControlNet. Its weights look like any other's, so it is known by its file's
    name, or by its union type. For the other ControlNets, "none" means the same as "auto" and becomes that, so that
    equal requests have equal texts.
    """
    chosen = []
    for options, name in zip((unit or ControlOptions() for unit in units), controlnets, strict=False):
        preprocessor, is_masked = options.preprocessor, has_mask or options.mask is not None
        if preprocessor == "inpaint" and not is_masked:
            raise InputError("the inpaint preprocessor needs a mask; pass --control_mask, or img2img's --mask")
        if options.type == "inpaint" or "inpaint" in Path(name).name.lower():
            chosen.append("inpaint" if preprocessor == "auto" and is_masked else preprocessor)
        else:
            chosen.append("auto" if preprocessor == "none" else preprocessor)
    if any(unit and unit.mask for unit in units) and "inpaint" not in chosen:
        raise InputError("--control_mask needs --control_preprocessor inpaint")
    return tuple(chosen) if set(chosen) - {"auto"} else None


def _preprocessor_named(label: str, field: str) -> str:
    if (name := _PREPROCESSOR_NAMES.get(label.lower())) is None:
        raise UnknownNameError(field, label, list(PREPROCESSORS))
    return name


def from_a1111(unit: Mapping[str, Any]) -> ControlOptions:
    """Translate the fields of one of A1111's ControlNet units. A field that is left out has our default.

    As in A1111, a number outside its slider's range stands for the default. Clients send -1, or 0.5, to mean that.
    """
    options: dict[str, Any] = {}
    if module := unit.get("module"):
        name = _preprocessor_named(module, "module")
        thresholds = (unit.get("threshold_a", -1), unit.get("threshold_b", -1))
        values = [
            value if number.low <= value <= number.high else number.default
            for number, value in zip(PREPROCESSORS[name].numbers, thresholds, strict=False)
        ]
        options["preprocessor"] = parse_preprocessor(f"{name}:{','.join(map(str, values))}")
        if PREPROCESSORS[name].package and not unit.get("pixel_perfect"):
            side = unit.get("processor_res", -1)
            options["resolution"] = int(side) if RESOLUTIONS[0] <= side <= RESOLUTIONS[1] else A1111_RESOLUTION
    for field, ours, labels, others in (
        ("control_mode", "mode", MODES, dict(enumerate(MODES))),
        ("resize_mode", "resize", RESIZES, dict(enumerate(RESIZES)) | _OLD_RESIZE_LABELS),
        ("union_control_type", "type", UNION_TYPES, {"Unknown": "none", "All": "none"}),
    ):
        if (given := unit.get(field, "")) != "":
            known = {label: name for name, label in labels.items()} | others
            if given not in known:
                raise UnknownNameError(field, given, list(labels.values()))
            options[ours] = known[given]
    return ControlOptions(**options)


# The keys of a unit in PNG text, with the unit's field and a reader for each. "Union Type" is sdgraph's own.
TEXT_KEYS: dict[str, tuple[str, Any]] = {
    "Module": ("module", str),
    "Processor Res": ("processor_res", float),
    "Threshold A": ("threshold_a", float),
    "Threshold B": ("threshold_b", float),
    "Pixel Perfect": ("pixel_perfect", "True".__eq__),
    "Control Mode": ("control_mode", str),
    "Resize Mode": ("resize_mode", str),
    "Union Type": ("union_control_type", str),
}


def as_text_fields(options: ControlOptions) -> dict[str, Any]:
    """Return the options that aren't at their defaults, by their keys in PNG text."""
    fields, (name, numbers) = dict[str, Any](), split_preprocessor(options.preprocessor)
    if options.preprocessor != "auto":
        fields["Module"] = LABELS[name]
    if PREPROCESSORS[name].package:
        fields |= {"Processor Res": options.resolution} if options.resolution else {"Pixel Perfect": True}
    fields |= {f"Threshold {letter}": f"{number:g}" for letter, number in zip("AB", numbers, strict=False)}
    fields["Control Mode"] = None if options.mode == "balanced" else MODES[options.mode]
    fields["Resize Mode"] = None if options.resize == "stretch" else RESIZES[options.resize]
    return fields | {"Union Type": (UNION_TYPES | {"none": "Unknown"}).get(options.type)}
