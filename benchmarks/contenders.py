"""The runtimes that peers.py compares. Each gets a checkpoint's UNet or decoder as a plain diffusers module."""

import copy
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import torch

import sdgraph
from sdgraph.formats.config import read_config
from sdgraph.models.filling import Dtypes
from sdgraph.models.loader import load_checkpoint


class Denoise(torch.nn.Module):
    def __init__(self, unet):
        super().__init__()
        self.unet = unet

    def forward(self, latents, timestep, context):
        return self.unet(latents, timestep, context, return_dict=False)[0]


def stock_work(options, dtype=torch.float32):
    """Return a plain diffusers module and its inputs: a guided step (batch 2), or one picture's decoder."""
    model = load_checkpoint(Path(options.ckpt), read_config(Path(options.config)), lambda spec: Dtypes())
    torch.manual_seed(0)
    side = options.size // 8
    if options.work == "vae":
        return model.vae.decoder.to(dtype), (torch.randn(1, 4, side, side).to(dtype),)
    context, latents = torch.randn(2, 77, model.spec.unet.context_dim), torch.randn(2, 4, side, side)
    return model.unet.to(dtype), (latents.to(dtype), torch.tensor([501.0, 501.0]), context.to(dtype))


def channels_last(module, inputs):
    first = inputs[0].contiguous(memory_format=torch.channels_last)
    return module.to(memory_format=torch.channels_last), (first, *inputs[1:])


def calling(module, inputs):
    return lambda: getattr(result := module(*inputs), "sample", result)


def wrapped(options, dtype=torch.float32, precision="full"):
    module, inputs = stock_work(options, dtype)
    runner = sdgraph.GraphRunner("cpu", strict=True, precision=precision)
    call = calling(runner.wrap(module), inputs)
    call.runner = runner
    return call


class Pipeline:
    """sdgraph's own pipeline, at its defaults. It times the second step of a picture, or the decoding after it."""

    def __init__(self, options):
        self._pipe, self._options = sdgraph.load(options.ckpt, options.config, device="cpu", strict=True), options

    def __call__(self):
        self.timed()

    def timed(self):
        times, size = [], self._options.size
        self._pipe(steps=2, height=size, width=size, progress=lambda *_: times.append(time.perf_counter()))
        return times[2] - times[1] if self._options.work == "step" else time.perf_counter() - times[2]


def frozen_compile(module, backend="inductor"):
    torch._inductor.config.freezing = True
    module = copy.deepcopy(module).to(memory_format=torch.channels_last)
    return torch.compile(module, backend=backend, fullgraph=True, dynamic=False)


def compiled(options, dtype, backend="inductor"):
    import torch._inductor.config

    if backend == "zentorch":
        import zentorch  # noqa: F401
    torch._inductor.config.freezing_discard_parameters = True  # otherwise the copy stays beside the prepacked weights
    module, inputs = channels_last(*stock_work(options, dtype))
    return calling(frozen_compile(module, backend), inputs)


def openvino(options, **settings):
    sys.modules["openvino_telemetry"] = None  # with the import blocked, OpenVINO uses a stub that sends nothing
    import openvino

    module, inputs = stock_work(options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = Denoise(module).eval() if len(inputs) > 1 else module
        model = openvino.convert_model(traced, example_input=inputs, input=[list(t.shape) for t in inputs])
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    arrays = [tensor.numpy() for tensor in inputs]
    return lambda: torch.from_numpy(request.infer(arrays)[0])


CONTENDERS = {
    "stock": lambda options: calling(*stock_work(options)),
    "stock-bf16": lambda options: calling(*channels_last(*stock_work(options, torch.bfloat16))),
    "compile": partial(compiled, dtype=torch.float32),
    "compile-bf16": partial(compiled, dtype=torch.bfloat16),
    "zentorch-bf16": partial(compiled, dtype=torch.bfloat16, backend="zentorch"),
    "openvino": openvino,  # its defaults: bfloat16 where the processor has it
    "openvino-f32": partial(openvino, INFERENCE_PRECISION_HINT="f32"),
    "sdgraph-mixed": partial(wrapped, precision="mixed"),
    "sdgraph-full": wrapped,
    "sdgraph-bf16": partial(wrapped, dtype=torch.bfloat16),
    "sdgraph-pipeline": Pipeline,
}
