from sdgraph.runtime.targets.platform import Platform


class CpuPlatform(Platform):
    kind = "cpu"
    device = "targets.cpu.device:CpuDevice"
    backends = {"fx": "targets.cpu.backend:CpuBackend", "iree": "targets.cpu.iree:IreeBackend"}
    backend_options = "iree:gfx[0-9a-f]+"
    backend_packages = {"iree": ("iree.turbine", "iree-turbine"), "compile:openvino": ("openvino.torch", "openvino")}
    is_accelerator = has_cards = False
    ray_resource = "CPU"
    doctor_backends = ("eager", "fx", "compile")


CPU = CpuPlatform()
