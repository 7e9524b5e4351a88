"""One 512 px step of FLUX.1 from a quantised or bfloat16 file, in sdgraph and in one peer, in turns.

    python benchmarks/quantized_step.py flux1-schnell-Q4_K.gguf --peer diffusers
    python benchmarks/quantized_step.py flux1-schnell-int8_convrot.safetensors --peer comfy-kitchen

The file has FLUX.1's original keys, at any depth. The prompt has 256 tokens. The peers are:

    diffusers      its own GGUF layers in bfloat16, or plain bfloat16 layers with --widen. sdgraph wraps the same model.
    comfy-kitchen  its `QuantizedTensor` in each layer, as ComfyUI has it. sdgraph wraps the same model.
    openvino       the model with int8 weights from NNCF, at the defaults. sdgraph gets the model in plain int8.
    none           sdgraph's own layers alone, for the peak memory, or to compare with stable-diffusion.cpp's log
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import diffusers
import gguf
import torch
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch import nn

import sdgraph
from sdgraph.host.memory import peak_resident_bytes
from sdgraph.host.processor import processor_name
from sdgraph.models.checkpoint import count_numbered, read_weights
from sdgraph.quantized.formats import FORMATS
from sdgraph.quantized.operators import Unrounded
from sdgraph.quantized.tensor import QuantizedWeight
from sdgraph.runtime.runner import engine_of


def load_flux(path, dtype):
    weights = read_weights(path)
    depth = [count_numbered(weights, prefix) for prefix in ("double_blocks.", "single_blocks.")]
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=depth[0], num_single_layers=depth[1])
    state = convert_flux_transformer_checkpoint_to_diffusers(weights)
    model.requires_grad_(False).load_state_dict({key: value.to(dtype) for key, value in state.items()}, assign=True)
    return model.eval()


def change_layers(model, change):
    for layer in [layer for layer in model.modules() if isinstance(getattr(layer, "weight", None), QuantizedWeight)]:
        layer.weight = change(layer, layer.weight)


def as_diffusers_gguf(layer, weight):
    layer.__class__, layer.compute_dtype = GGUFLinear, weight.dtype
    return GGUFParameter(weight.codes, quant_type=gguf.GGMLQuantizationType[weight.format.upper()])


def as_comfy_kitchen(layer, weight):
    from comfy_kitchen.tensor import QuantizedTensor, TensorWiseINT8Layout

    settings = TensorWiseINT8Layout.Params(weight.scale, weight.dtype, tuple(weight.shape), convrot=True)
    return nn.Parameter(QuantizedTensor(weight.codes, "TensorWiseINT8Layout", settings), requires_grad=False)


def as_floats(layer, weight):
    return nn.Parameter(weight.dequantize(), requires_grad=False)


def in_openvino(path, call):
    sys.modules["openvino_telemetry"] = None  # with the import blocked, OpenVINO and NNCF send nothing
    import nncf
    import openvino

    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = load_flux(path, torch.float32)
            change_layers(self.model, as_floats)

        def forward(self, latents, prompt, pooled, time, places, prompt_places):
            return self.model(latents, prompt, pooled, time, places, prompt_places, return_dict=False)[0]

    converted = openvino.convert_model(Step(), example_input=call, input=[tensor.shape for tensor in call])
    compiled = openvino.compile_model(nncf.compress_weights(converted), "CPU")
    return lambda *inputs: [torch.from_numpy(compiled(list(inputs))[0])]


def timed(model, call):
    started = time.perf_counter()
    return model(*call)[0].float(), time.perf_counter() - started


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--peer", choices=["diffusers", "comfy-kitchen", "openvino", "none"], default="none")
    parser.add_argument("--widen", action="store_true", help="unpack the weights to bfloat16 first")
    parser.add_argument("--format", choices=FORMATS, help="quantise the weights again, to this format")
    parser.add_argument("--save_memory", action="store_true", help="give the file's pages back, as --max_memory does")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--error", action="store_true", help="also compare with float32 on the same stored weights")
    options, generator = parser.parse_args(), torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if options.peer in ("diffusers", "comfy-kitchen") else torch.float32
    sizes = (1, 1024, 64), (1, 256, 4096), (1, 768)
    values = [*(torch.randn(size, generator=generator).bfloat16() for size in sizes), torch.ones(1) / 4]
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(32.0), torch.arange(32.0))
    call = (*(value.to(dtype) for value in values), places, torch.zeros(256, 3))
    peer = in_openvino(options.file, call) if options.peer == "openvino" else None
    model = load_flux(options.file, dtype)
    if name := options.format:
        change_layers(
            model,
            lambda _, w: nn.Parameter(QuantizedWeight(name, FORMATS[name].quantize(w.dequantize()), dtype), False),
        )
    if options.peer in ("diffusers", "comfy-kitchen"):
        change = as_floats if options.widen else as_diffusers_gguf if options.peer == "diffusers" else as_comfy_kitchen
        change_layers(peer := model, change)
    runner = sdgraph.GraphRunner("cpu", strict=True, precision="mixed")
    if options.save_memory:
        engine_of(runner).limit_prepacking(0)
    contenders = {"sdgraph": runner.wrap(model)} | ({options.peer: peer} if peer else {})
    facts = {"processor": processor_name(), "first_call_seconds": round(timed(contenders["sdgraph"], call)[1], 1)}
    if options.peer == "openvino":
        timed(peer, call)
    rounds = [{name: timed(one, call) for name, one in contenders.items()} for _ in range(options.rounds)]
    facts["seconds"] = {name: [round(one[name][1], 2) for one in rounds] for name in contenders}
    if peer:
        facts["speed_up"] = round(statistics.median(one[options.peer][1] / one["sdgraph"][1] for one in rounds), 2)
    facts |= {"peak_gb": round(peak_resident_bytes() / 1e9, 2), "file_gb": round(options.file.stat().st_size / 1e9, 2)}
    if options.error:
        with Unrounded():
            exact = timed(model, [tensor.float() for tensor in call])[0]
        facts["errors"] = {name: float((rounds[0][name][0] - exact).norm() / exact.norm()) for name in contenders}
    report = runner.report()
    print(json.dumps(facts | {"packed_bytes": report["packed_bytes"], "share": report["stages"][0]["captured_share"]}))


if __name__ == "__main__":
    main()
