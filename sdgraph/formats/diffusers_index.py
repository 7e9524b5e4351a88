"""What a diffusers folder holds, by its JSON files."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError

INDEX = "model_index.json"

_UNUSED_NATIVELY = ("safety_checker", "image_encoder")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def components(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Return the library and class of each component in model_index.json, leaving out the null ones."""
    pairs = {name: value for name, value in index.items() if isinstance(value, list) and len(value) == 2}
    return {name: (library, kind) for name, (library, kind) in pairs.items() if isinstance(library, str)}


def needed_parts(folder: Path) -> list[str]:
    unused = _UNUSED_NATIVELY if runs_natively(folder) else ()
    return [name for name in components(read_json(folder / INDEX)) if name not in unused]


def runs_natively(folder: Path) -> bool:
    """Whether the folder holds SD 1.x, SD 2.x or SDXL, which run in sdgraph's pipeline. Others run in diffusers'."""
    kinds = {name: str(kind) for name, (_, kind) in components(read_json(folder / INDEX)).items()}
    encoders = [kind for name, kind in kinds.items() if name.startswith("text_encoder")]
    if (kinds.get("unet"), kinds.get("vae")) != ("UNet2DConditionModel", "AutoencoderKL") or "prior" in kinds:
        return False
    return all(kind.startswith("CLIPText") for kind in encoders) and not kinds.get("scheduler", "").startswith("EDM")


def refuse_custom_code(folder: Path) -> None:
    index = read_json(folder / INDEX)
    if not isinstance(index.get("_class_name", ""), str):
        raise _custom(folder, "its pipeline")
    for name, (library, _) in components(index).items():
        # diffusers imports the library that the index names, or a file of that name among the part's own.
        if not name.isidentifier() or not _is_builtin_library(library) or (folder / name / f"{library}.py").exists():
            raise _custom(folder, f"its {name}")
        for file in (folder / name).glob("*config.json"):
            config = read_json(file)
            names_kernel = any("attn_implementation" in key and "/" in str(value) for key, value in config.items())
            if names_kernel or "auto_map" in config:
                raise _custom(folder, f"its {name}")


def _is_builtin_library(library: str) -> bool:
    package = importlib.util.find_spec("diffusers")
    pipelines = Path(str(package and package.origin)).with_name("pipelines")
    return library in ("diffusers", "transformers") or (library.isidentifier() and (pipelines / library).is_dir())


def _custom(folder: Path, part: str) -> InputError:
    return InputError(f"{folder} needs custom code for {part}, and sdgraph never runs code from a model's files")


def weights_variant(*folders: Path) -> str | None:
    """Return the variant "fp16" if any of these components has only `.fp16` weight files, and otherwise None."""
    for folder in filter(Path.is_dir, folders):
        names = [file.name for file in folder.iterdir() if ".safetensors" in file.name or ".bin" in file.name]
        if names and all(".fp16" in name for name in names):
            return "fp16"
    return None
