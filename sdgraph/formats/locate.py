"""From `--ckpt` and `--config` to files on disk. It imports no torch."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from sdgraph._errors import InputError
from sdgraph.host.paths import bundled, user_path

from .config import read_config
from .contents import Part
from .diffusers_index import INDEX, needed_parts, refuse_custom_code, runs_natively
from .families import family_of, transformer_in
from .spec import ModelSpec
from .weight_files import sniff

log = logging.getLogger("sdgraph")

HUB_PREFIX = "hf:"
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")


@dataclass(frozen=True)
class Located:
    path: Path
    spec: ModelSpec | None  # None for a diffusers folder, or a checkpoint without a yaml
    is_native: bool = True  # False if the model runs in a diffusers pipeline, and not in sdgraph's
    yaml: Path | None = None
    transformer: Part | None = None  # set if the file is of one of the families that load from separate files

    def files(self) -> list[Path]:
        """Return every file whose content affects the pictures."""
        if not self.path.is_dir():
            return [self.path, *filter(None, [self.yaml])]
        parts = [self.path / part for part in needed_parts(self.path)]
        return [self.path / INDEX, *(file for part in parts for file in files_of(part))]


def files_of(path: Path) -> list[Path]:
    """Return the file itself, or the files in the folder."""
    return sorted(filter(Path.is_file, path.glob("*"))) if not path.is_file() else [path]


def locate(ckpt: str | None, config: str | None) -> Located:
    """Find and check the files. Only a name that starts with `hf:` reaches the network."""
    yaml = _config_path(config) if config else None
    spec = read_config(yaml) if yaml else None
    if ckpt is None:
        demo = read_config(bundled("configs", "demo.yaml"))
        if spec is not None and (spec.unet, spec.vae) != (demo.unet, demo.vae):
            raise InputError(f"{config} is not the demo model's yaml; pass its checkpoint with --ckpt")
        return Located(bundled("ckpt", "demo.safetensors"), spec or demo, yaml=yaml)
    path = fetch(ckpt)
    if path.is_dir():
        if not (path / INDEX).is_file():
            raise InputError(f"{path} is a folder without model_index.json; pass a checkpoint or a diffusers folder")
        if spec is not None:
            raise InputError(f"{path} is a diffusers folder, which has its own configuration; leave --config out")
        refuse_custom_code(path)
        for file in (file for part in needed_parts(path) for file in (path / part).glob("*.safetensors")):
            sniff(file)
        return Located(path, None, runs_natively(path))
    if transformer := transformer_in(path):
        if spec is not None:
            raise InputError(f"{path} is {family_of(transformer).label}, which has no yaml; leave --config out")
        return Located(path, None, is_native=False, transformer=transformer)
    if spec is None:
        beside = [path.with_suffix(".yaml"), path.with_suffix(".yml")]
        if path.stem in ("demo", "demo-eps") and path.resolve() == bundled("ckpt", path.name):
            beside.append(bundled("configs", f"{path.stem}.yaml"))
        if yaml := next(filter(Path.is_file, beside), None):
            spec = read_config(yaml)
    return Located(path, spec, yaml=yaml)


def _config_path(config: str) -> Path:
    """`configs/...` also works outside a checkout: it falls back to the bundled yamls."""
    path = user_path(config)
    if not path.exists() and path.parts[:1] == ("configs",):
        shipped = bundled("configs", str(Path(*path.parts[1:])))
        return shipped if shipped.is_file() else path
    return path


def fetch(name: str) -> Path:
    """Return a local path as it is; download `hf:owner/repo[/file]`."""
    if not name.startswith(HUB_PREFIX):
        return user_path(name)
    owner, repository, file = [*name.removeprefix(HUB_PREFIX).split("/", 2), "", ""][:3]
    if not (owner and repository):
        raise InputError(f"{name} must be hf:owner/repo or hf:owner/repo/file")
    import huggingface_hub

    try:
        if file:
            return Path(huggingface_hub.hf_hub_download(f"{owner}/{repository}", file))
        return _fetch_repository(f"{owner}/{repository}")
    except InputError:
        raise
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"can't download {name}: {reason}. Check the name, the network and `hf auth login`") from error


def _fetch_repository(repository: str) -> Path:
    import huggingface_hub

    try:
        files = huggingface_hub.list_repo_files(repository)
    except Exception as error:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, INDEX, local_files_only=True)).parent
        except OSError:
            raise error from None
    if INDEX in files:
        folder = Path(huggingface_hub.hf_hub_download(repository, INDEX)).parent
        parts = [[file for file in files if file.startswith(f"{part}/")] for part in needed_parts(folder)]
    elif "config.json" in files and any(file.startswith("diffusion_pytorch_model") for file in files):  # a ControlNet
        parts = [[file for file in files if file == "config.json" or file.startswith("diffusion_pytorch_model")]]
    else:
        singles = [file for file in files if file.endswith((".safetensors", ".ckpt", ".gguf"))]
        if len(singles) != 1:
            raise InputError(f"name one file, as hf:{repository}/FILE; it has {', '.join(singles[:10]) or 'none'}")
        return Path(huggingface_hub.hf_hub_download(repository, singles[0]))
    wanted = [file for part in parts for file in part if file.endswith(_SMALL_FILES) and ".index." not in file]
    wanted += [file for part in parts for file in _one_copy_of_weights(part)]
    return Path(huggingface_hub.snapshot_download(repository, allow_patterns=wanted))


def _one_copy_of_weights(files: list[str]) -> list[str]:
    """Choose one format of a network's weights; a repository often has safetensors, .bin, fp16 and EMA copies."""
    for suffix, variant in ((".safetensors", False), (".safetensors", True), (".bin", False), (".bin", True)):
        chosen = [f for f in files if suffix in f and "ema" not in f and (".fp16" in f) == variant]
        if chosen:
            return chosen
    return []
