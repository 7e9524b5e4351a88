"""Every variant of the C kernels, on fixed cases of the tests that this processor's own variant gets at random.

`pytest --kernels arm:i8mm tests/runtime` runs all of those tests on one variant.
"""

import contextlib
import functools
import itertools
import platform
import sys
from pathlib import Path

import pytest
import torch

from sdgraph.host.processor import processor_features
from sdgraph.quantized.formats import FORMATS
from sdgraph.runtime.targets.cpu.kernels import build, calibration, library, operators, stored
from tests import variants
from tests.doubles.kernels.remote import RemoteLibrary
from tests.runtime.passes import test_passes as passes
from tests.runtime.passes.test_passes import noise
from tests.runtime.targets import test_mixed as mixed
from tests.runtime.targets import test_stored_kernels as stored_weights

pytestmark = pytest.mark.slow
NATIVE = [name for name in build.VARIANTS if name != "generic" and build.VARIANTS[name].architecture == "x86_64"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("variants")


def with_arguments(test):
    return test.hypothesis.inner_test


def check_float32():
    for case in [
        (2, 17, 35, 21, 30, True, "gaps"),
        (1, 331, 19, 18, 17, False, "dense"),
        (3, 16, 5, 70, 31, True, "dense"),
    ]:
        with_arguments(passes.test_winograd)(None, *case)
    with_arguments(passes.test_winograd_with_small_tiles_on_small_maps)(None, 2, 181, 5, 7, True, "dense")
    with_arguments(passes.test_patch_conv)(None, 2, 19, 35, 12, 3, 2, 1, "reversed")
    with_arguments(passes.test_linear)(None, 2, 53, 801, 77, True, "dense")
    with_arguments(passes.test_attention)(None, 2, 2, 41, 193, 45, "dense")
    with_arguments(passes.test_norms)(None, 3, 3, 11, (23, 31), True, "dense")
    with_arguments(passes.test_a_residual_block_fuses_whole)(None, 2, 9, 9, True, "dense")
    with_arguments(passes.test_geglu_fuses_where_its_halves_are_whole_panels)(None, 2, 70, 96, "dense")
    with_arguments(stored_weights.test_modulation_and_gates)(2, 96, "dense", "gelu")
    passes.test_kernels_pass_nan_on(None)


def check_int16():
    tests = mixed.TestKernels
    for case in [(101, 700, 77, "gaps"), (1, 33, 8, "dense"), (37, 321, 130, "dense")]:
        with_arguments(tests.test_linear)(*case)
    for case in [(1, 321, 37, 9, 4, "dense"), (2, 33, 5, 7, 2, "gaps")]:
        with_arguments(tests.test_winograd)(*case)
    for case in [(2, 41, 450, 77, 6), (3, 9, 32, 32, 1), (1, 35, 193, 321, 0.01)]:
        with_arguments(tests.test_attention)(*case)
    for pattern, size in itertools.product(["equal", "one value", "outliers", "zero rows"], [1e-25, 1e12]):
        tests.test_no_sum_overflows(320, pattern, size)
    tests.test_a_row_gives_the_same_bits_wherever_it_is_in_a_tile(331)
    tests.test_even_attention_over_equal_values_does_not_overflow()
    for value, operand in itertools.product([torch.nan, torch.inf], range(2)):
        operands = [noise(5, 64), noise(7, 64)]
        operands[operand][2, 40] = value
        assert not mixed.linear(*operands).select(operand, 2).isfinite().any()


def check_stored_weights():
    for name in ("q4_k", "bf16", *(name for name in FORMATS if name.startswith("int8"))):
        with_arguments(stored_weights.test_a_layer_of_any_shape)(name, 37, 50, 1100, "gelu", "dense")
    with_arguments(stored_weights.test_a_layer_of_any_shape)("int8", 9, 270, 4400, "", "dense")
    for name in (name for name, format in FORMATS.items() if not format.rotation):
        stored_weights.test_any_bytes_decode_as_in_pytorch(name)
    stored_weights.test_every_float16_is_decoded()
    for arithmetic in stored_weights.LIMITS:
        stored_weights.test_no_sum_overflows_and_nothing_hides_nan(arithmetic, 1e15)


@pytest.mark.parametrize("variant", [*NATIVE, *variants.EMULATED, *(f"arm:{name}" for name in variants.ARM_PROCESSORS)])
@torch.no_grad()
def test_a_variant_computes_what_torch_does(variant, folder):
    own = library.load()
    if variant == own.name or (variant == "16-lanes" and own.panel == 32):
        pytest.skip("the other tests use this variant")
    if variant == "emulated-amd" and own.name == "avx512-amd":
        pytest.skip("the other tests use the real instructions")
    with variants.using(variant, folder):
        check_float32(), check_int16(), check_stored_weights()


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="it reads Linux's x86 flags")
def test_this_processor_gets_the_variants_that_linux_says_it_can_run():
    flags, avx512 = set(processor_features().split()), {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
    flags |= {"AMD"} if "AuthenticAMD" in Path("/proc/cpuinfo").read_text() else set()
    needs = {"amx": {"amx_int8"}, "avx512-amd": {*avx512, "avx512_vnni", "AMD"}}
    needs |= {"avx512-vnni": {*avx512, "avx512_vnni"}, "avx512": avx512}
    needs |= {"avx2-vnni": {"avx_vnni"}, "avx2": {"avx2", "fma"}, "generic": set()}
    assert library.supported_variants() == [name for name, needed in needs.items() if needed <= flags]


def test_an_arm_processor_gets_the_variants_that_it_can_run(folder, monkeypatch):
    found = []
    for processor in variants.ARM_PROCESSORS.values():
        with contextlib.closing(RemoteLibrary(variants.on_arm("processor", processor, folder), monkeypatch)) as remote:
            found.append([name for name in build.VARIANTS if remote.supports(name.encode())])
    assert found == [["generic"], ["dotprod", "generic"], ["i8mm", "dotprod", "generic"]]


def test_the_kernels_compile_for_windows(folder):
    libraries = {name: folder / f"{name}.dll" for name in ("processor", "amx")}
    variants.require(variants.WINDOWS_COMPILER)
    assert build.build(libraries, [variants.WINDOWS_COMPILER], ["-O1"]) == {}
    content = libraries["amx"].read_bytes()
    assert content.startswith(b"MZ") and b"int16_winograd4" in content
    assert not any(name in content for name in (b"libgomp", b"libgcc_s", b"libwinpthread"))  # users have none of these


def amx_against_vectors():
    kernels = library.Kernels("avx512-vnni", variants.emulated("16-lanes"))
    kernels.challenger = library.Kernels("amx", variants.emulated("emulated-amx"))
    return kernels


@pytest.mark.parametrize("speeds, is_wrong", [([1.05, 3, 0.5, 2], False), ([3, 3, 3, 3], True)])
def test_a_challenger_is_used_where_it_is_right_and_clearly_faster(speeds, is_wrong, monkeypatch, request):
    kernels = amx_against_vectors()
    request.getfixturevalue("empty_cache")
    monkeypatch.delenv("SDGRAPH_SHIPPED_CACHE")  # on a processor with AMX, it has real timings
    if is_wrong:
        kernels.challenger.int16_attention = lambda *arguments: kernels.int16_attention(*arguments[:-2], 0.2, 1)
    timings = iter(speeds)
    monkeypatch.setattr(calibration, "_speed_over", lambda *products: next(timings))
    monkeypatch.setattr(calibration, "_ROWS_PER_THREAD", 8)
    for _ in range(2):  # the second time, the timings come from the disk cache
        monkeypatch.setattr(calibration, "_measured", {})
        chosen = calibration.fastest.__wrapped__(kernels)
        names = ["int16_linear", "int16_words", "int16_attention", "int16_stored_linear", "int8_pack_tokens", "linear"]
        taken = [name for name in names if getattr(chosen, name) is getattr(kernels.challenger, name)]
        assert taken == ([*names[:2], *names[3:5]] if is_wrong else ["int16_attention", "int8_pack_tokens"])
    assert "amx for stored weights in int8" in chosen.name and chosen.key != kernels.key


@pytest.mark.parametrize("against_torch, arithmetics", [(1.5, ("int16", "int8")), (0.3, ("int8",))])
def test_on_arm_int16_must_beat_torch_too(against_torch, arithmetics, monkeypatch, empty_cache):
    kernels, timings = library.Kernels("dotprod", library.open_library(library.load().name)), iter([1.3, against_torch])
    monkeypatch.setattr(calibration, "_speed_over", lambda *products: [run() for run in products] and next(timings))
    monkeypatch.setattr(calibration, "_measured", {})
    assert calibration.fastest(kernels).arithmetics == arithmetics


def winograd(batch, channels, outputs, side):
    weight = operators.pack_winograd(noise(outputs, channels, 3, 3), 4 if side > 8 else 2, "int16")
    return functools.partial(operators.winograd_conv, torch.ones(batch, channels, side, side), weight, None, outputs)


def linear(rows, depth, outputs):
    weight = operators.pack_linear(noise(outputs, depth), "int16")
    return functools.partial(operators.linear, torch.ones(rows, depth), weight, None, outputs)


def stored_linear(rows, depth, outputs):
    tokens, weight = (
        stored.pack_tokens([noise(rows, depth)], 0, "int16"),
        (noise(outputs, depth), None, None, "f32", False),
    )
    return functools.partial(stored.stored_linear, tokens, weight, None, (rows, outputs), "int16")


def attention(heads, queries, keys):
    query, key = noise(1, heads, queries, 64), noise(1, heads, keys, 64)
    return functools.partial(operators.attention, query, key, key, 0.125, "int16")


def group_norm(batch, channels, side):
    return functools.partial(operators.group_affine, noise(batch, channels, side, side), 32, None, None, 1e-5)


def test_the_layers_of_stable_diffusion_fill_many_threads_with_the_same_results(folder, monkeypatch):
    many = variants.ManyThreads(folder)
    monkeypatch.setattr(operators, "_kernels", many.kernels)
    layers = [
        (winograd, 2, 320, 320, 64),
        (winograd, 2, 640, 640, 32),
        (winograd, 2, 1280, 1280, 8),
        (attention, 10, 1024, 1024),
    ]
    layers += [
        (linear, 8192, 320, 320),
        (linear, 128, 1280, 1280),
        (stored_linear, 512, 256, 3072),
        (group_norm, 2, 320, 64),
    ]
    for layer, *sizes in layers:
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
        expected = (run := layer(*sizes))()
        for threads in (8, 32, 64):
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            many.work_and_duration()
            assert torch.equal(run(), expected)
            work, duration = many.work_and_duration()
            assert work / duration / threads > 0.8, (layer.__name__, sizes, threads)
