"""Maps a weights file into memory, or reads it where that is impossible. Nothing in the file is ever run."""

from __future__ import annotations

import errno
import pickle
import re
import types
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.formats.diffusers_index import INDEX, read_json
from sdgraph.formats.weight_files import can_map, sniff

from .quantized_files import join_comfy_parts, read_gguf

Weights = dict[str, Tensor]

_TENSOR_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class _Placeholder:
    """Replaces each class or function that a pickle names, such as Lightning's callbacks, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def _ignore(self, *args: Any) -> None: ...

    __setstate__ = __setitem__ = __call__ = append = extend = add = _ignore


class _Parameters(dict[str, Any]):
    """Replaces the ParameterDict in which older embeddings keep their vectors."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state["_parameters"])


class _TensorsOnly(pickle.Unpickler):
    """Unpickles tensors, and replaces all other objects with placeholders.

    `torch.load(weights_only=True)` can't be used, because it refuses to fill a placeholder for a dict or list subclass.
    """

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch.nn.modules.container", "ParameterDict"):
            return _Parameters
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return lambda *args: getattr(torch._utils, name)(*args)
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        return type("Inert", (_Placeholder,), {})


_RESTRICTED_PICKLE = types.SimpleNamespace(
    __name__="restricted_pickle", Unpickler=_TensorsOnly, load=lambda file, **kw: _TensorsOnly(file, **kw).load()
)


def read_weights(path: Path) -> Weights:
    """A quantised matrix comes as one `QuantizedWeight`, without the keys of its scales."""
    if (kind := sniff(path)) == "gguf":
        return read_gguf(path)
    return join_comfy_parts(path, _read_tensors(path, kind))


def read_safetensors(path: Path) -> Weights:
    return safetensors.torch.load_file(path) if can_map(path) else safetensors.torch.load(path.read_bytes())


def _read_tensors(path: Path, kind: str) -> Weights:
    try:
        if kind == "safetensors":
            return read_safetensors(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = _unpickle(path, mapped=kind == "zip" and can_map(path))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:150]
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # a damaged index causes a bad seek
            raise InputError(
                f"can't read {path}: {error.strerror}. Check the disk or the mount that it is on"
            ) from error
        if kind == "safetensors" and (stored := re.search(r"unknown variant `(\w+)`", reason)):
            raise InputError(
                f"{path} has tensors of type {stored[1]}, which safetensors can't read; update it"
            ) from error
        raise InputError(f"{path} is truncated or damaged ({reason}); download it again") from error
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        content = content["state_dict"]
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no state dict; pass a Stable Diffusion checkpoint")
    weights = _tensors(content)
    for name, part in content.items():  # embeddings and IP-Adapters have a second level
        if isinstance(name, str) and isinstance(part, dict):
            weights |= {f"{name}.{key}": value for key, value in _tensors(part).items()}
    return weights


def _tensors(content: dict[Any, Any]) -> Weights:
    return {key: value.detach() for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}


def under(weights: Weights, prefix: str) -> Weights:
    """Return the weights whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def count_numbered(keys: Iterable[str], prefix: str) -> int:
    """One more than the highest N among keys that start with `prefix` + N."""
    pattern = re.compile(re.escape(prefix) + r"(\d{1,3})\.")
    return max((int(match[1]) + 1 for key in keys if (match := pattern.match(key))), default=0)


def read_network(path: Path) -> tuple[Weights, dict[str, Any]]:
    """Read one network from a file or a `save_pretrained` folder. Return its weights and its config, or {}."""
    file = path
    if path.is_dir():
        files = [
            file for suffix in (".safetensors", ".bin") for file in sorted(path.glob(f"*{suffix}"), key=_name_length)
        ]
        if not files or (path / INDEX).exists():
            raise InputError(f"{path} is not the folder of one network, with config.json and a file of weights")
        file = files[0]
    config = file.with_name("config.json")
    is_named_by_library = path.is_dir() or file.name.startswith(("diffusion_pytorch_model", "pytorch_model", "model."))
    return read_weights(file), read_json(config) if is_named_by_library and config.is_file() else {}


def _name_length(path: Path) -> int:
    return len(path.name)  # the shortest name is the one without a variant such as .fp16


def _unpickle(path: Path, mapped: bool) -> Any:
    if mapped and path.suffix != ".safetensors":
        return torch.load(str(path), "cpu", _RESTRICTED_PICKLE, weights_only=False, mmap=True)
    with path.open("rb") as file:  # given a path, newer torch goes by the suffix
        return torch.load(file, "cpu", _RESTRICTED_PICKLE, weights_only=False)
