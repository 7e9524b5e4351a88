"""Chooses between ways to compute a matrix product by timing them on this processor. The timings are kept on disk.

The instruction set alone doesn't say which is fastest. torch's libraries may use a matrix unit that the C kernels
can't, as on Apple's processors, and the same instructions run at very different rates on different cores.
"""

import contextlib
import copy
import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.host.processor import has_matrix_unit

from . import build, library, operators, stored
from .arithmetics import ARITHMETICS

log = logging.getLogger("sdgraph")

# The kernels' float32 product may be slower than torch's and still pay, since the kernels fuse other operators into it.
PAYS_AS_IS = 0.8  # the lowest speed, as a share of torch's, at which all kernels are used
PAYS_WITH_WINOGRAD = 0.4  # the same for Winograd's convolutions, which need a quarter of the multiplications
_BFLOAT16_WINS_AT = 2.5
_CLEARLY_FASTER = 1.1
_LARGEST_DIFFERENCE = 2e-3  # between two variants' results, relative
_ROUNDS = 30
_ROWS_PER_THREAD = 192

_measured: dict[str, float] = {}

Product = Callable[[], Tensor]


def relative_speed(kernels: Any) -> float:
    """The speed of the C kernels' float32 matrix product, divided by torch's."""
    # A bad figure may only mean a busy moment, so it isn't kept.
    return _speed(
        "float32 against torch", kernels, lambda: _speed_over(_linear("float32"), _torch_linear()), PAYS_AS_IS
    )


def bfloat16_wins(kernels: Any) -> bool:
    """Whether oneDNN's bfloat16 beats the 16-bit C kernels by more than Winograd makes up."""
    if not has_matrix_unit():
        return False  # oneDNN then has the same instructions, and no Winograd
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    return _speed("oneDNN's bfloat16 against int16", kernels, _measure_bfloat16) >= _BFLOAT16_WINS_AT


@functools.cache
def fastest(kernels: Any) -> Any:
    """Return `kernels` with the functions of its challenger that are faster, and without arithmetics that don't pay."""
    chosen, challenger = copy.copy(kernels), kernels.challenger
    for label, (arithmetic, files, product) in _CONTESTS.items() if challenger else ():
        measure = functools.partial(_challenge, challenger, kernels, functools.partial(product, arithmetic))
        if _speed(f"{label}, {challenger.name} against {kernels.name}", kernels, measure) >= _CLEARLY_FASTER:
            for name in (ARITHMETICS[arithmetic].prefix + name for file in files for name in library.PRODUCTS[file]):
                setattr(chosen, name, getattr(challenger, name))
            chosen.name += f", {challenger.name} for {label}"
    chosen.key = digest(kernels.key, chosen.name)
    # On x86, int16 has always been measured to be faster than float32. On Arm it takes three products of bytes.
    is_in_doubt = build.VARIANTS[kernels.name].architecture == "aarch64"
    if is_in_doubt and _speed("int16 against float32", chosen, _measure_int16, _CLEARLY_FASTER) < _CLEARLY_FASTER:
        chosen.arithmetics = tuple(name for name in chosen.arithmetics if name != "int16")
    return chosen


def _speed(subject: str, kernels: Any, measure: Callable[[], float], lowest_to_cache: float = 0) -> float:
    """Return a cached ratio of speeds, or else `measure` it with these kernels."""
    key = digest(subject, kernels.key)
    if key not in _measured:
        cache = DiskCache()
        if (speed := cache.read_json("speed", key, float)) is None:
            with _using(kernels), torch.autocast("cpu", enabled=False):
                speed = measure()
            if speed >= lowest_to_cache:
                cache.write_json("speed", key, speed, f"{subject}: {speed:.2f} times the speed")
        _measured[key] = speed
    return _measured[key]


def _challenge(challenger: Any, baseline: Any, prepare: Callable[[], Product]) -> float:
    """Return the challenger's speed divided by the baseline's, or 0 if their results differ."""
    products: list[Product] = []
    for kernels in (challenger, baseline):
        with _using(kernels):
            products.append(functools.partial(_run_with, kernels, prepare()))
    result, expected = (product() for product in products)
    if not (result - expected).norm() <= _LARGEST_DIFFERENCE * expected.norm():
        log.warning("a product of the %s kernels is wrong on this processor, so it isn't used", challenger.name)
        return 0.0
    return _speed_over(*products)


def _measure_int16() -> float:
    int16 = _linear("int16")
    return min(_speed_over(int16, _linear("float32")), _speed_over(int16, _torch_linear()))


def _measure_bfloat16() -> float:
    """oneDNN gets its weight prepacked, as it does in a graph."""
    x, weight = (operand.bfloat16() for operand in _operands())
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    return _speed_over(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""), _linear("int16"))


@contextlib.contextmanager
def _using(kernels: Any) -> Iterator[None]:
    """Make the functions of `operators` call these kernels, in this thread."""
    outer = operators.stand_in.set(kernels)
    try:
        yield
    finally:
        operators.stand_in.reset(outer)


def _run_with(kernels: Any, product: Product) -> Tensor:
    with _using(kernels):
        return product()


def _noise(*shape: int) -> Tensor:
    """It has a generator of its own, so that the caller's random numbers stay as they were."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32, device="cpu")


def _operands(depth: int = 640) -> tuple[Tensor, Tensor]:
    """A product that is large enough to keep every thread busy."""
    return _noise(_ROWS_PER_THREAD * torch.get_num_threads(), depth), _noise(640, depth)


def _torch_linear() -> Product:
    return functools.partial(torch.nn.functional.linear, *_operands())


def _linear(arithmetic: str) -> Product:
    x, weight = _operands()
    return functools.partial(operators.linear, x, operators.pack_linear(weight, arithmetic), None, len(weight))


def _attention(arithmetic: str) -> Product:
    query, key, value = _noise(3, 1, torch.get_num_threads(), 768, 64)
    return functools.partial(operators.attention, query, key, value, 0.125, arithmetic)


def _stored_linear(arithmetic: str) -> Product:
    x, values = _operands(2048)
    weight = (values * 20).to(torch.int8), None, None, "int8", False  # `StoredWeight`'s arguments; there are no scales
    shape = len(x), len(values)
    return lambda: stored.stored_linear(stored.pack_tokens([x], 0, arithmetic), weight, None, shape, arithmetic)


# The kernels that are chosen together, because they share a layout: their arithmetic, C files, and product to time.
_CONTESTS = {
    "prepacked layers": ("int16", ("gemm", "linear", "winograd2", "winograd4"), _linear),
    "attention": ("int16", ("attention",), _attention),
    "stored weights in int16": ("int16", ("stored",), _stored_linear),
    "stored weights in int8": ("int8", ("stored",), _stored_linear),
}


def _speed_over(one: Product, other: Product) -> float:
    ones, others = zip(*((_seconds(one), _seconds(other)) for _ in range(_ROUNDS)), strict=True)
    return min(others) / min(ones)


def _seconds(product: Product) -> float:
    started = time.perf_counter()
    product()
    return time.perf_counter() - started
