"""Methods that `accelerate` puts on a user's objects. A copy or a pickle of such an object has the original."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sdgraph.reporting.events import StageEntered

if TYPE_CHECKING:
    from sdgraph.runtime.dispatch import Dispatcher
    from sdgraph.runtime.engine import Engine

# The keyword arguments in which pipelines give a denoiser its prompt, and a ControlNet its hint.
_PER_REQUEST = ("encoder_hidden_states", "added_cond_kwargs", "pooled_projections", "controlnet_cond")


class Patch:
    def __init__(self, owner: Any, name: str) -> None:
        self._original = getattr(owner, name)
        functools.update_wrapper(self, self._original, updated=())
        self._owner, self._name, self._was_own = owner, name, name in vars(owner)
        self._is_active = True
        vars(owner)[name] = self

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
        if vars(self._owner).get(self._name) is self:
            del vars(self._owner)[self._name]
            vars(self._owner).update({self._name: self._original} if self._was_own else {})

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self._original],)


class Around(Patch):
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
    def __init__(self, module: Any, stage: str, engine: Engine, follows_module: bool) -> None:
        super().__init__(module, "forward")
        self._stage, self._engine, self._follows_module = stage, engine, follows_module
        self._runners: dict[str, Dispatcher] = {}  # at most one, by its device's name

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        engine.events.send(StageEntered(self._stage))
        weight = next(self._owner.parameters(), None) if self._follows_module else None
        place = engine.device.name if weight is None else str(weight.device)
        if place == "meta":  # offloaded, layer by layer
            return self._original(*args, **kwargs)
        from sdgraph.runtime.dispatch import Dispatcher
        from sdgraph.runtime.module import WrapOptions

        if (runner := self._runners.get(place)) is None:  # the first call, or the first after `.to(device)`
            self._drop_programs()
            device = engine.device if place == engine.device.name else engine.open(place)
            packs = not self._stage.startswith("text_encoder")
            options = WrapOptions(invariant_keywords=_PER_REQUEST, prepacks=packs)
            runner = Dispatcher(engine, self._original, self._stage, options, device)
            self._runners[place] = runner
        return runner(*args, **kwargs)

    def undo(self) -> None:
        super().undo()
        self._drop_programs()

    def _drop_programs(self) -> None:
        while self._runners:
            self._runners.popitem()[1].drop_programs()
