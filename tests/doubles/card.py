"""What every double shares: a tape of operators, a log of events, and faults on demand."""

import contextlib
from dataclasses import dataclass

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from . import simulated

aten = torch.ops.aten

_SYNCING_OPERATORS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default}
_SYNCING_METHODS = {"cpu", "numpy", "tolist", "item", "__bool__", "__float__", "__int__"}


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _tensors(tree):
    return (
        [tree]
        if isinstance(tree, torch.Tensor)
        else [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    )


class Tape(TorchDispatchMode):
    """Records operators with their buffers and Python values, and runs them again over the same buffers."""

    def __init__(self, card, on_sync):
        super().__init__()
        self.card, self.on_sync, self.steps, self.made = card, on_sync, [], []
        self.made_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in _SYNCING_OPERATORS:
            self.on_sync()
            return func(*args, **(kwargs or {}))  # whoever allowed this gets the value frozen
        return self.launch(func, args, kwargs or {}, writes=func._schema.is_mutable)

    def launch(self, function, args, kwargs, writes=False):
        self.card.trip("during")
        self.card.on_record(self, function)
        if torch.Tag.inplace_view in getattr(function, "tags", ()):
            return function(*args, **kwargs)
        # Aliases stand for addresses: they don't follow a tensor whose storage is swapped later.
        frozen = tree_map_only(torch.Tensor, aten.alias.default, (args, kwargs))
        result = function(*args, **kwargs)
        read = {_address(tensor) for tensor in _tensors(frozen)}
        fresh = [(i, aten.alias(t)) for i, t in enumerate(_tensors(result)) if _address(t) not in read]
        if fresh or writes:
            self.steps.append((function, *frozen, fresh))
            self.made += [tensor for _, tensor in fresh]
            self.made_bytes += sum(tensor.nbytes for _, tensor in fresh if not tensor.is_cpu)
        return result

    def replay(self):
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, fresh in self.steps:
                results = _tensors(function(*args, **kwargs))
                for position, buffer in fresh:
                    buffer.copy_(results[position])

    def keep_old_values(self, tensor):
        """From now on, replays don't see what is written to this tensor."""
        address = _address(tensor)

        def snapshot(operand):
            return operand.clone() if _address(operand) == address else operand

        self.steps = [(f, *tree_map_only(torch.Tensor, snapshot, step[:2]), step[2]) for f, *step in self.steps]

    def scramble(self):
        for tensor in self.made:
            tensor.untyped_storage().fill_(255)  # NaN, as a float


class HostReads(TorchFunctionMode):
    def __init__(self, on_read):
        super().__init__()
        self.on_read = on_read

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in _SYNCING_METHODS:
            self.on_read()
        return func(*args, **(kwargs or {}))


@dataclass
class Fault:
    at: str
    message: str
    times: float
    after: int
    poisons: bool


class Card:
    out_of_memory = ""

    def __init__(self):
        self.events, self.faults, self.tape, self.silicon = [], [], None, None
        self.compiled_modules = []

    def fail(self, at, message="injected fault", times=1, after=0, poisons=False):
        """Raise at "begin", "during", "end", "replay", "sync" or "compile"; `times=None` is for ever.

        On the simulated device, also at any "kernel" or at one by its name. After a fault that `poisons`, all fail.
        """
        self.faults.append(Fault(at, message, float("inf") if times is None else times, after, poisons))

    def trip(self, at):
        for fault in self.faults:
            if fault.at == at and fault.times:
                fault.after -= 1
                if fault.after < 0:
                    fault.times -= 1
                    if fault.poisons:
                        self.fail("kernel", fault.message, times=None)
                    raise self.error(fault.message)

    def error(self, message):
        return RuntimeError(message)

    def on_record(self, tape, function):
        """Called for each operator in a capture."""

    def admit(self, operator, tensors):
        """Called for each kernel on the simulated device."""

    def on_use(self, tensors):
        """Called with the operands of each kernel and each copy on the simulated device."""

    def on_upload(self, target, non_blocking):
        """Called for each copy from the host to the simulated device."""

    def on_free(self, address):
        """Called when memory of the simulated device is freed."""

    def overlapping_bytes(self):
        """Each tape keeps its own intermediate results. This is how many of those bytes real graphs would share."""
        return 0

    def memory(self):
        """Bytes in use, at most so far, and in all."""
        if self.silicon:
            return self.silicon.used, self.silicon.peak, self.silicon.capacity
        return 4 << 30, 8 << 30, 16 << 30

    def count(self, event):
        return self.events.count(event)

    def watching_host_reads(self):
        return HostReads(lambda: self.events.append("host read"))

    @contextlib.contextmanager
    def refusing(self, too_large):
        """Run out of memory at each operator, recorded or not, for which `too_large(func, args)` holds."""
        card = self

        class Refusal(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if too_large(func, args):
                    raise card.error(card.out_of_memory)
                return func(*args, **(kwargs or {}))

        with Refusal():
            yield

    def compile_graph_module(self, module, example):
        self.compiled_modules.append(module)
        return module.forward

    def stand_in_for_compiler(self, monkeypatch, names, check=lambda: None):
        """Compiled kernels bypass the dispatcher, but a capture records them: as one launch, here."""
        real = torch.compile

        def compile(function, *, backend="inductor", options=None, **settings):
            if backend not in names:
                return real(function, backend=backend, options=options, **settings)
            assert not (options or {}).get("triton.cudagraphs"), "Inductor's own graphs can't nest in ours"
            compiled = []

            def run(*args):
                if not compiled:
                    check()
                    assert self.tape is None, "compiling inside a capture"
                    self.trip("compile")
                    self.events.append(f"compile {backend}")
                    compiled.append(real(function, backend=self.compile_graph_module, **settings))
                if self.tape is None:
                    return compiled[0](*args)
                with _disable_current_modes(), torch._C.DisableTorchFunction():
                    return self.tape.launch(function, args, {})

            return run

        monkeypatch.setattr(torch, "compile", compile)
        listed = torch.compiler.list_backends
        monkeypatch.setattr(torch.compiler, "list_backends", lambda **kwargs: [*listed(**kwargs), *names])


def place_tensors(monkeypatch, device_class, card):
    """On the simulated device if this process has one, and otherwise on the CPU."""
    card.silicon = simulated.silicon
    place = card.silicon.device if card.silicon else torch.device("cpu")
    monkeypatch.setattr(device_class, "torch_device", property(lambda self: place))
    if card.silicon:
        card.silicon.card = card
