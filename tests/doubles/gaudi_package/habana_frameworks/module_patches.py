"""What the bridge does to torch's modules in lazy mode: it names and hooks them, and wraps their parameters."""

import torch
from torch import nn

running = []


class HabanaParameterWrapper(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def entering(module, inputs):
    running.append(module.custom_name)


def leaving(module, inputs, output):
    running.pop()


def adopt(name, value):
    if isinstance(value, nn.Module) and not vars(value).get("names_hook"):
        vars(value).update(custom_name=name, names_hook=True)
        value.register_forward_pre_hook(entering)
        value.register_forward_hook(leaving, always_call=True)


def wrap(value):
    if type(value) is nn.Parameter:
        value.__class__ = HabanaParameterWrapper


def install(monkeypatch):
    plain = dict(vars(nn.Module))

    def naming(method):
        def patched(module, name, value):
            adopt(name, value)
            plain[method](module, name, value)

        return patched

    def get_attribute(module, name):
        value = plain["__getattr__"](module, name)
        vars(module).setdefault("checked_parameters", set()).add(name)
        wrap(value)
        return value

    def move(module, *args, **kwargs):
        for parameter in module.parameters():
            wrap(parameter)
        return plain["to"](module, *args, **kwargs)

    for method in ("__setattr__", "add_module"):
        monkeypatch.setattr(nn.Module, method, naming(method))
    monkeypatch.setattr(nn.Module, "__getattr__", get_attribute)
    monkeypatch.setattr(nn.Module, "to", move)
