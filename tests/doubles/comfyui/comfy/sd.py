"""What the nodes are given, and a sampler."""

import copy
import uuid

import torch
from torch import nn

from . import model_management
from .model_patcher import ModelPatcher
from .networks import WIDTH, Transformer
from .patcher_extension import Executor, WrappersMP


def load_model(device="cpu"):
    base = nn.Module()
    base.diffusion_model = Transformer().requires_grad_(False)
    return ModelPatcher(base, device)


def sample(patcher, seed=0, steps=6, control=None, before_step=lambda: None):
    def run():
        for one in filter(None, (patcher, control and control.control_model_wrapped)):
            model_management.load(one)
        x = torch.randn(1, 64, WIDTH, generator=torch.Generator().manual_seed(seed)).to(patcher.load_device)
        sigmas = torch.linspace(1, 0, steps + 1)
        for step in range(steps):
            before_step()
            own = {
                "uuids": [uuid.uuid4()],
                "sigmas": sigmas[step],
                "sample_sigmas": sigmas,
                "wrappers": patcher.wrappers,
            }
            options = patcher.model_options["transformer_options"] | own
            residual = control and control.strength * control.control_model(x)
            model = Executor(base.diffusion_model, base, patcher.get_wrappers(WrappersMP.APPLY_MODEL))
            x = x - model(x, options, residual) / (2 * steps)
        return x.cpu()

    base = patcher.model
    vars(base)["current_patcher"] = patcher
    try:
        return Executor(run, None, patcher.get_wrappers(WrappersMP.OUTER_SAMPLE))()
    finally:
        vars(base)["current_patcher"] = None


class VAE:
    def __init__(self):
        self.first_stage_model = Transformer().requires_grad_(False)
        self.patcher = ModelPatcher(self.first_stage_model)

    def run(self, x):
        model_management.load(self.patcher)
        return self.first_stage_model.decode(x)


class CLIP:
    def __init__(self):
        self.cond_stage_model = Transformer().requires_grad_(False)
        self.patcher = ModelPatcher(self.cond_stage_model)

    def clone(self):
        new = copy.copy(self)
        new.patcher = self.patcher.clone()
        return new

    def run(self, x):
        model_management.load(self.patcher)
        return self.cond_stage_model.encode_token_weights(x)


class ControlNet:
    def __init__(self):
        self.control_model, self.strength, self.previous_controlnet = Transformer().requires_grad_(False), 1.0, None
        self.control_model_wrapped = ModelPatcher(self.control_model)

    def copy(self):
        return copy.copy(self)
