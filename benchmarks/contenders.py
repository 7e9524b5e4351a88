"""The stock networks of a checkpoint, and each runtime's way of speeding one up."""

import copy
import sys
import warnings
from pathlib import Path

import torch

import sdgraph
from sdgraph.formats.config import read_config
from sdgraph.models.loader import Dtypes, load_checkpoint


class Denoise(torch.nn.Module):
    def __init__(self, unet):
        super().__init__()
        self.unet = unet

    def forward(self, latents, timestep, context):
        return self.unet(latents, timestep, context, return_dict=False)[0]


def stock_work(ckpt, config, work, size):
    """Return a stock diffusers module and its inputs: a guided step (batch 2), or one picture's decoder."""
    model = load_checkpoint(Path(ckpt), read_config(Path(config)), lambda spec: Dtypes())
    torch.manual_seed(0)
    side = size // 8
    if work == "vae":
        return model.vae.decoder, (torch.randn(1, 4, side, side),)
    context = torch.randn(2, 77, model.spec.unet.context_dim)
    return model.unet, (torch.randn(2, 4, side, side), torch.tensor([501.0, 501.0]), context)


def _tensor(result):
    return getattr(result, "sample", result)


def stock(module, inputs):
    return lambda: _tensor(module(*inputs))


def ours(module, inputs):
    runner = sdgraph.GraphRunner("cpu", strict=True)
    wrapped = runner.wrap(module)
    call = lambda: _tensor(wrapped(*inputs))  # noqa: E731
    call.runner = runner
    return call


def frozen_compile(module):
    torch._inductor.config.freezing = True
    return torch.compile(copy.deepcopy(module).to(memory_format=torch.channels_last), fullgraph=True, dynamic=False)


def torch_compile(module, inputs):
    import torch._inductor.config

    torch._inductor.config.freezing_discard_parameters = True  # or the copy and the packed weights both stay
    compiled = frozen_compile(module)
    inputs = (inputs[0].contiguous(memory_format=torch.channels_last), *inputs[1:])
    return lambda: _tensor(compiled(*inputs))


def openvino(module, inputs):
    sys.modules["openvino_telemetry"] = None  # with the import blocked, OpenVINO uses a stub that sends nothing
    import openvino

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = Denoise(module).eval() if len(inputs) > 1 else module
        model = openvino.convert_model(traced, example_input=inputs, input=[list(t.shape) for t in inputs])
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    arrays = [tensor.numpy() for tensor in inputs]
    return lambda: torch.from_numpy(request.infer(arrays)[0])


CONTENDERS = {"stock": stock, "sdgraph": ours, "torch.compile": torch_compile, "openvino": openvino}
