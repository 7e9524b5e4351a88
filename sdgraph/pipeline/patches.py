"""Methods that `accelerate` puts on a user's objects. A copy or a pickle of such an object has the original."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

from sdgraph.reporting.events import StageEntered
from sdgraph.runtime.dispatch import Dispatcher
from sdgraph.runtime.engine import Engine
from sdgraph.runtime.guards import hooks
from sdgraph.runtime.guards.slots import Slot
from sdgraph.runtime.module import WrapOptions

# The keyword arguments in which pipelines give a denoiser its prompt, and a ControlNet its hint.
_PER_REQUEST = ("encoder_hidden_states", "added_cond_kwargs", "pooled_projections", "controlnet_cond")


class Patch:
    # Hooks copy the `__dict__` of a method that they wrap. With the runner in it, the module couldn't be copied.
    __slots__ = ("__dict__", "__weakref__", "_is_active", "_name", "_original", "_owner", "_was_own")

    def __init__(self, owner: Any, name: str, slot: Slot | None = None) -> None:
        """`slot` is where a hook keeps the method. Without it, the patch becomes an attribute of `owner`."""
        self._original = slot.get() if slot else getattr(owner, name)
        functools.update_wrapper(self, self._original, updated=())
        self._owner, self._name, self._was_own = owner, name, name in vars(owner)
        self._is_active = True
        (slot or Slot(vars(owner), name)).set(self)

    @property
    def sdgraph_target(self) -> Callable[..., Any]:
        return self._original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._call if self._is_active else self._original)(*args, **kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def undo(self) -> None:
        """If someone else's patch lies on top, this one stays beneath it and only passes calls on."""
        self._is_active = False
        if vars(self._owner).get(self._name) is self and not self._was_own:
            del vars(self._owner)[self._name]
        for slot in self._slots():
            if slot.get() is self:
                slot.set(self._original)

    def _slots(self) -> list[Slot]:
        return [Slot(vars(self._owner), self._name)]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self._original],)


class Around(Patch):
    __slots__ = ("_after", "_before")

    def __init__(
        self, owner: Any, name: str, before: Callable[[], None] = lambda: None, after: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(owner, name)
        self._before, self._after = before, after

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        self._before()
        try:
            return self._original(*args, **kwargs)
        finally:
            self._after()


class Replayer(Patch):
    """Takes the place of a network's own `forward`. Hooks that replace `forward` always stay outside it."""

    __slots__ = ("_component", "_dispatchers", "_engine", "_follows", "_options", "_stage")

    def __init__(
        self, module: Any, component: Any, stage: str, engine: Engine, options: WrapOptions, follows: bool
    ) -> None:
        """`module` is `component` or a part of it. With `follows`, it runs on the device that its weights are on."""
        hooked = [slot for slot in hooks.forward_slots(module)[1:] if hooks.is_own_forward(slot.get(), module)]
        super().__init__(module, "forward", hooked[0] if hooked else None)
        self._component, self._stage, self._engine, self._follows = component, stage, engine, follows
        self._options = dataclasses.replace(
            options,
            invariant_keywords=_PER_REQUEST,
            weights_move=lambda: options.weights_move() or hooks.moves_weights(component),
        )
        self._dispatchers: dict[str, Dispatcher] = {}  # at most one, by its device's name

    @staticmethod
    def of(module: Any) -> "Replayer | None":
        values = (slot.get() for slot in hooks.forward_slots(module))
        return next((value for value in values if isinstance(value, Replayer) and value._is_active), None)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        engine.events.send(StageEntered(self._stage))
        if (name := self._device_name()) == "meta":
            return self._original(*args, **kwargs)
        if (dispatcher := self._dispatchers.get(name)) is None:  # the first call, or the first after `.to(device)`
            self._drop_programs()
            device = engine.device if name == engine.device.name else engine.open(name)
            dispatcher = self._dispatchers[name] = Dispatcher(
                engine, self._original, self._stage, self._options, device
            )
        return dispatcher(*args, **kwargs)

    def _device_name(self) -> str:
        weight = next(self._owner.parameters(), None) if self._follows else None
        if weight is None:
            return self._options.device_name or self._engine.device.name
        parts = (
            (self._component, *self._owner.modules()) if weight.is_meta or weight.is_cpu and self._is_hooked() else ()
        )
        return str(next(filter(None, map(hooks.execution_device, parts)), weight.device))

    def _is_hooked(self) -> bool:
        return any(name in vars(self._component) for name in ("_hf_hook", "_diffusers_hook"))

    def _slots(self) -> list[Slot]:
        return hooks.forward_slots(self._owner)

    def undo(self) -> None:
        super().undo()
        self._drop_programs()

    def _drop_programs(self) -> None:
        while self._dispatchers:
            self._dispatchers.popitem()[1].drop_programs()
