import importlib
import sys
import types
from pathlib import Path

import pytest
import torch

STAND_IN = Path(__file__).parents[1] / "doubles" / "comfyui"


@pytest.fixture
def host(monkeypatch, restores_trust):
    """The stand-in for ComfyUI, freshly imported with the nodes. Like the real one, it runs in inference mode."""
    monkeypatch.syspath_prepend(STAND_IN)
    names = {"sd": "comfy.sd", "networks": "comfy.networks", "memory": "comfy.model_management"}
    names |= {"attention": "comfy.ldm.modules.attention", "nodes": "sdgraph.comfyui.nodes", "server": "server"}
    modules = {short: importlib.import_module(name) for short, name in names.items()}
    torch.manual_seed(0)
    with torch.inference_mode():
        yield types.SimpleNamespace(**modules, texts=modules["server"].PromptServer().texts)
    for name in list(sys.modules):
        if name.partition(".")[0] in ("comfy", "server") or name.startswith("sdgraph.comfyui."):
            del sys.modules[name]
