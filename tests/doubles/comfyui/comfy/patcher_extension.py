import types

CallbacksMP = types.SimpleNamespace(ON_CLONE="clone", ON_DETACH="detach")
WrappersMP = types.SimpleNamespace(APPLY_MODEL="apply model", OUTER_SAMPLE="sample")


class Executor:
    """Calls the first wrapper, which is given an executor for the rest."""

    def __init__(self, function, owner, wrappers):
        self.function, self.class_obj, self.wrappers = function, owner, wrappers

    def __call__(self, *args, **kwargs):
        if not self.wrappers:
            return self.function(*args, **kwargs)
        return self.wrappers[0](Executor(self.function, self.class_obj, self.wrappers[1:]), *args, **kwargs)
