"""What the offloading hooks of diffusers and accelerate need from a card, and the simulated device lacks."""

import functools

import safetensors.torch
import torch

import sdgraph
from sdgraph.runtime.engine import Engine
from tests import doubles
from tests.doubles import simulated


def simulate_card(monkeypatch):
    """Return the double of a CUDA card. Its tensors are on the device `card:0`."""
    card, data, open_device = doubles.simulate("cuda", monkeypatch), torch._C.TensorBase.data, Engine.open

    def set_data(tensor, value):
        """torch lets `.data` move a tensor between the CPU and CUDA, but not to a device that Python registered."""
        if tensor.device.type == value.device.type:
            data.__set__(tensor, value)
        else:
            torch._C._swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))

    monkeypatch.setattr(torch.Tensor, "data", property(data.__get__, set_data), raising=False)
    monkeypatch.setattr(torch, "_has_compatible_shallow_copy_type", lambda old, new: old.is_meta == new.is_meta)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(Engine, "open", lambda engine, name: open_device(engine, _real(name)))
    start, load_file = sdgraph.GraphRunner.__init__, safetensors.torch.load_file
    monkeypatch.setattr(
        sdgraph.GraphRunner, "__init__", lambda runner, name, *a, **k: start(runner, _real(name), *a, **k)
    )

    def load_to_card(path, device="cpu"):
        return {name: tensor.to(device) for name, tensor in load_file(path).items()}

    monkeypatch.setattr(safetensors.torch, "load_file", load_to_card)
    absolute = torch.ops.aten.abs.default  # T5 calls it, and torch's own kernel resizes an empty output
    simulated.silicon.library.impl(absolute, functools.partial(simulated.silicon.run, absolute), "PrivateUse1")
    return card


def _real(device):
    return str(device).replace("card", "cuda")
