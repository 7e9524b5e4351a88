"""Installs a double when sdgraph imports the device's module: no sooner, as that would import torch too early."""

import importlib.machinery
import json
import os
import sys

SETTING = json.loads(os.environ.get("SDGRAPH_TEST_DOUBLE", "{}"))
WATCHED = ("CUDA_LAUNCH_BLOCKING", "ENABLE_CONSOLE", "PT_HPU_LAZY_MODE")


def set_kernel_place(module):
    module.GAUDI_KERNELS = SETTING["kernels"] or os.devnull
    if SETTING["torch"]:
        from sdgraph.diagnosis import versions

        installed = versions.library_versions
        versions.library_versions = lambda *names: installed(*names) | {"torch": SETTING["torch"]}


def install_double(module):
    import pytest

    from tests import doubles
    from tests.doubles import gaudi, simulated

    patch, device = pytest.MonkeyPatch(), SETTING["device"]
    if SETTING["simulated"]:
        simulated.register("hpu" if device == "hpu" else "card")
    card = gaudi.install(patch, lazy=None) if device == "hpu" else doubles.install(device, patch)
    faults = SETTING["faults"]
    if journal := SETTING["journal"]:
        faults = [] if os.path.exists(journal) else faults
        with open(journal, "a") as file:
            print(json.dumps({name: os.environ[name] for name in WATCHED if name in os.environ}), file=file)
    for fault in faults:
        card.fail(**fault)


class AfterImport:
    def __init__(self, actions):
        self.actions = actions

    def find_spec(self, name, path=None, target=None):
        if name not in self.actions:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_act(module):
            execute(module)
            self.actions[name](module)

        spec.loader.exec_module = execute_and_act
        return spec


if SETTING:
    device_module = f"sdgraph.runtime.targets.{'gaudi.device' if SETTING['device'] == 'hpu' else 'gpu.vendors'}"
    sys.meta_path.insert(
        0, AfterImport({device_module: install_double, "sdgraph.runtime.targets.gaudi.platform": set_kernel_place})
    )
