"""Every way of writing to a weight reaches the next result, on every device."""

import gguf
import numpy as np
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch import nn

import sdgraph
from sdgraph.runtime.device import Device
from sdgraph.runtime.weights import weight as weight_module
from tests import doubles

WIDTH = 256  # a weight of this width is large enough for its pages to be tracked


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["pages", "hashes"])
def detection(request, monkeypatch):
    def refuse(process_id):
        raise OSError("not permitted")

    if request.param == "hashes":
        monkeypatch.setattr(weight_module, "_open_files", refuse)


class Attention(nn.Module):
    """A GPU would fuse its three projections, and keep the product of `mixing` with itself."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.mixing = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (self.q(x) * self.k(x) + self.v(x)) @ (self.mixing @ self.mixing) * self.gain


def swap_rows(weight):
    weight.data[[100, 101]] = weight.data[[101, 100]]


WRITES = {
    "middle rows": lambda net: net.k.weight.data[100:120].add_(0.1),
    "one value": lambda net: net.k.weight.data[128, 128].fill_(30),
    "first value": lambda net: net.v.weight.data[0, 0].fill_(30),
    "last value": lambda net: net.v.weight.data[-1, -1].fill_(30),
    "two rows swapped": lambda net: swap_rows(net.v.weight),
    "folded constant": lambda net: net.mixing.data[100:120].neg_(),
    "smallest weight": lambda net: net.gain.data.mul_(3),
}


def assert_follows(runner, net, write):
    fast, x = runner.wrap(net), torch.randn(32, WIDTH).to(runner.device)
    before = fast(x).cpu()
    fast(x)
    write(net)
    assert not torch.allclose(before, net(x).cpu(), atol=1e-2)
    torch.testing.assert_close(fast(x).cpu(), net(x).cpu(), rtol=1e-3, atol=1e-3)
    (stage,) = runner.report()["stages"]
    assert (stage["captures"] - stage["rebuilds"], stage["eager_calls"]) == (1, 0)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("device", ["cpu", "lazy"])
def test_a_write_through_data(device, write, detection):
    assert_follows(sdgraph.GraphRunner(device, strict=True), Attention().eval(), WRITES[write])


@pytest.mark.simulated
@pytest.mark.parametrize("double", ["cuda", "mps", "hpu", "hpu-eager"])
def test_a_write_through_data_on_a_card(double, monkeypatch):
    card = doubles.simulate(double, monkeypatch)
    for write in WRITES.values():
        # An HPU graph can miss a write. It is then recorded again, which counts as a fallback.
        runner = sdgraph.GraphRunner(doubles.device_of(double), strict=double != "hpu")
        assert_follows(runner, Attention().eval().to(runner.device), write)
    if double == "cuda":  # the card is not waited for
        fast, x = runner.wrap(Attention().eval().to(runner.device)), torch.randn(32, WIDTH).to(runner.device)
        fast(x)
        card.silicon.counts.clear()
        fast(x)
        assert not card.silicon.counts["downloads"] and not card.silicon.counts["host reads"]


def test_a_write_through_a_numpy_view_that_was_made_earlier(detection):
    net = Attention().eval()
    view = net.k.weight.detach().numpy()
    assert_follows(sdgraph.GraphRunner("cpu", strict=True), net, lambda _: np.negative(view[90], out=view[90]))


def test_a_write_to_an_inference_tensor(detection):
    with torch.inference_mode():
        net = Attention().eval()
        assert_follows(sdgraph.GraphRunner("cpu", strict=True), net, lambda net: net.k.weight[100:120].add_(0.1))


def test_two_runners_both_see_one_write():
    net, x = Attention().eval(), torch.randn(32, WIDTH)
    wrapped = [sdgraph.GraphRunner("cpu", strict=True).wrap(net) for _ in range(2)]
    for _ in range(3):
        for fast in wrapped:
            torch.testing.assert_close(fast(x), net(x), rtol=1e-3, atol=1e-3)
        WRITES["middle rows"](net)


def test_one_write_packs_one_weight_again(monkeypatch):
    refreshed, refresh = [], Device.refresh_constant
    monkeypatch.setattr(Device, "refresh_constant", lambda *arguments: refreshed.append(1) or refresh(*arguments))
    assert_follows(sdgraph.GraphRunner("cpu", strict=True), Attention().eval(), WRITES["middle rows"])
    assert len(refreshed) == 1


def test_reading_a_weight_is_no_write():
    tensor = torch.randn(1 << 18)
    watched = weight_module.HostContents(tensor)
    tensor.sum(), tensor.numpy().max()
    assert not watched.has_changed()


@pytest.mark.parametrize("replace", [True, False])
def test_a_quantised_weight(replace):
    kind = gguf.GGMLQuantizationType.Q8_0
    first, second = (torch.from_numpy(gguf.quantize(torch.randn(64, 64).numpy(), kind)) for _ in range(2))
    net, x = GGUFLinear(64, 64, compute_dtype=torch.float32).eval(), torch.randn(4, 64)
    net.weight = GGUFParameter(first, quant_type=kind)
    runner = sdgraph.GraphRunner("cpu", strict=True)
    fast = runner.wrap(net)
    fast(x)
    if replace:
        net.weight.data = second
    else:
        first[20:40] = second[20:40]
    torch.testing.assert_close(fast(x), net(x), rtol=1e-4, atol=1e-4)
    assert runner.report()["stages"][0]["eager_calls"] == 0


def test_an_attribute_of_the_wrapper_is_the_modules():
    net = nn.LeakyReLU(0.5)
    fast = sdgraph.GraphRunner("cpu", strict=True).wrap(net)
    fast(-torch.ones(2))
    fast.negative_slope = 3.0
    assert net.negative_slope == 3.0 and fast(-torch.ones(2)).tolist() == [-3, -3]
    del fast.inplace
    assert not hasattr(net, "inplace")
