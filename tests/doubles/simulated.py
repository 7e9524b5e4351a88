"""A real second device type, through torch's PrivateUse1, whose memory and kernels are the host's.

As on a card: mixing its tensors with the CPU's raises, a move is a copy, and half precision is summed in float32.
It counts transfers, host reads and memory, and runs out of memory at `capacity`. Registering can't be undone.
"""

import collections
import functools
import weakref

import torch
from torch.utils import backend_registration

aten = torch.ops.aten

AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
silicon = None  # this process's, once it is registered

_CPU, _CPU_KERNEL = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = aten.set_.source_Storage_storage_offset.redispatch
_ONLY_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to", "view_as_real"}
_WITHOUT_CPU_ENTRY = {"convolution", "arange", "embedding"}
_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
_HOST_READS = {"_local_scalar_dense", "nonzero", "equal"}
_PRODUCTS = {"convolution", "mm", "addmm", "bmm", "baddbmm", "attend"}


def _viewing(storage, like, blank):
    layout = (like.storage_offset(), like.shape, like.stride())
    return _set_storage(_CPU_KERNEL, blank, storage, *layout)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    return _viewing(tensor.untyped_storage().on_host, tensor, torch.empty(0, dtype=tensor.dtype))


def _map_tensors(function, value):
    """torch's own tree_map would take longer than most kernels do."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)([_map_tensors(function, item) for item in value])
    return {key: _map_tensors(function, item) for key, item in value.items()} if isinstance(value, dict) else value


def _summed_in_float32(operator, args, kwargs):
    dtype = args[0].dtype
    wide = _map_tensors(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, args)
    return operator(*wide, **kwargs).to(dtype)


class Silicon:
    def __init__(self, device):
        self.device, self.card = device, None
        self.counts = collections.Counter()  # "uploads", "downloads" and "host reads"
        self.uploads_from = collections.Counter()  # by the address on the host
        self._allocated, self.peak, self.capacity = 0, 0, 16 << 30

    @property
    def used(self):
        return self._allocated - self.card.overlapping_bytes()

    def run(self, operator, *args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return self._run(operator, args, kwargs)

    def _run(self, operator, args, kwargs):
        name, given = operator.__name__.partition(".")[0], {}

        def lower(tensor):
            if tensor.is_cpu and tensor.dim() and name not in _TAKE_HOST_INDICES:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cpu as well")
            alias = _on_host(tensor)
            given[id(alias)] = tensor
            return alias

        args, kwargs = _map_tensors(lower, args), _map_tensors(lower, kwargs)
        if name.startswith("bitwise") and operator._overloadname.startswith("Tensor"):  # Python unwrapped the number
            args = [torch.tensor(one) if isinstance(one, int) else one for one in args]
        self.card.trip("kernel")
        self.card.trip(name)
        self.card.admit(name, given.values())
        self.card.on_use(given.values())
        self.counts["host reads"] += name in _HOST_READS
        if "device" in kwargs:
            kwargs["device"] = _CPU
        is_half_product = name in _PRODUCTS and "out" not in kwargs and args[0].itemsize == 2
        results = _summed_in_float32(operator, args, kwargs) if is_half_product else operator(*args, **kwargs)
        return _map_tensors(lambda t: self._written(given[id(t)], t) if id(t) in given else self._allocate(t), results)

    def _written(self, tensor, result):
        """torch makes some operators, such as `abs`, of a kernel that resizes an empty `out` tensor."""
        if tensor.shape == result.shape:
            return tensor
        return _viewing(self._allocate(result.clone()).untyped_storage(), result, tensor)

    def _allocate(self, result):
        on_host = result.untyped_storage()
        size = on_host.nbytes()
        if self.used + size > self.capacity:
            raise self.card.error(self.card.out_of_memory)
        self._allocated += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(on_host, self._free, size, on_host.data_ptr()).atexit = False
        storage = torch._C._construct_storage_from_data_pointer(on_host.data_ptr(), self.device, size)
        storage.on_host = on_host
        return _viewing(storage, result, torch._C._acc.create_empty_tensor((0,), result.dtype))

    def _free(self, size, address):
        self._allocated -= size
        self.card.on_free(address)

    def copy(self, target, source, non_blocking=False):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.counts["uploads"] += source.is_cpu
            self.counts["downloads"] += target.is_cpu
            if source.is_cpu:
                self.uploads_from[source.data_ptr()] += 1
                self.card.on_upload(target, non_blocking)
            self.card.on_use(tensor for tensor in (target, source) if not tensor.is_cpu)
            _on_host(target).copy_(_on_host(source))
        return target


def _kernels():
    """Each operator that the CPU has a kernel for, and that isn't made of others."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        is_basic = name.startswith("aten::") and not has(name, "CompositeImplicitAutograd")
        if is_basic and (packet in _WITHOUT_CPU_ENTRY or has(name, "CPU")):
            yield packet, getattr(getattr(aten, packet), overload or "default")


def register(name):
    global silicon
    backend_registration._setup_privateuseone_for_python_backend(name)
    getattr(torch, name).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]  # `autocast` asks for it
    silicon = Silicon(torch.device(name, 0))
    silicon.library = library = torch.library.Library("aten", "IMPL")
    library.impl("copy_", silicon.copy, "PrivateUse1")
    library.impl("_fused_sdp_choice", lambda *args, **kwargs: 0, "PrivateUse1")  # attention takes the math kernel
    # One by one, since a fallback for the whole device can't run under a dispatch mode.
    for packet, operator in _kernels():
        if packet in _ONLY_METADATA:
            library.impl(operator, functools.partial(operator.redispatch, _CPU_KERNEL), "PrivateUse1")
        elif packet not in ("copy_", "_fused_sdp_choice"):
            library.impl(operator, functools.partial(silicon.run, operator), "PrivateUse1")
