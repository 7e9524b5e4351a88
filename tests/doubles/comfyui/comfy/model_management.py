class Cancelled(BaseException):
    pass


is_cancelled = False
loaded = []  # patchers


def throw_exception_if_processing_interrupted():
    global is_cancelled
    if is_cancelled:
        is_cancelled = False
        raise Cancelled


def load(patcher):
    """Whichever patcher has the network is detached first, even if it is the one that is asked for."""
    patcher.model_patches_models()
    for other in [other for other in loaded if other.model is patcher.model]:
        loaded.remove(other)
        other.detach(unpatch_all=False)
    patcher.partially_load(patcher.load_device, 1e32, force_patch_weights=False)
    loaded.append(patcher)


def unload_all():
    while loaded:
        loaded.pop().detach()
