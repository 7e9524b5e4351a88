"""Maps a weights file into memory. Nothing in the file is ever run."""

from __future__ import annotations

import pickle
import types
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.formats.weight_files import sniff

Weights = dict[str, Tensor]

_TENSOR_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class _Inert:
    """Stands for every class and function that a checkpoint names, such as Lightning's callbacks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def _ignore(self, *args: Any) -> None: ...

    __setstate__ = __setitem__ = __call__ = append = extend = add = _ignore


class _TensorsOnly(pickle.Unpickler):
    """torch's own `weights_only` reader refuses the stand-ins' dict and list subclasses, hence this allow-list."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return lambda *args: getattr(torch._utils, name)(*args)
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        return type("Inert", (_Inert,), {})


_RESTRICTED_PICKLE = types.SimpleNamespace(
    __name__="restricted_pickle", Unpickler=_TensorsOnly, load=lambda file, **kw: _TensorsOnly(file, **kw).load()
)


def read_weights(path: Path) -> Weights:
    kind = sniff(path)
    try:
        if kind == "safetensors":
            return safetensors.torch.load_file(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = _unpickle(path, mapped=kind == "zip")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:150]
        raise InputError(f"{path} is truncated or damaged ({reason}); download it again") from error
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        content = content["state_dict"]
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no state dict; pass a Stable Diffusion checkpoint")
    return {key: value.detach() for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}


def _unpickle(path: Path, mapped: bool) -> Any:
    if mapped and path.suffix != ".safetensors":
        return torch.load(str(path), "cpu", _RESTRICTED_PICKLE, weights_only=False, mmap=True)
    with path.open("rb") as file:  # given a path, newer torch goes by the suffix
        return torch.load(file, "cpu", _RESTRICTED_PICKLE, weights_only=False)
