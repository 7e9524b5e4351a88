"""Finds attention that a model spells out as two batched products and a softmax, as ComfyUI does on a CPU."""

from torch import fx

from .nodes import Info, arguments, aten, calls, find, info, insert, only_user, replace
from .plan import Plan


def recognise_attention(graph: fx.Graph, plan: Plan) -> None:
    """Rewrite `bmm(baddbmm(_, q, kT, beta=0, alpha=scale).softmax(-1), v)` as scaled_dot_product_attention."""
    for product in find(graph, aten.bmm.default):
        weights, value = (arguments(product)[name] for name in ("self", "mat2"))
        if not (calls(weights, aten.softmax.int) and only_user(weights) and arguments(weights)["dim"] in (-1, 2)):
            continue
        scores = arguments(weights)["self"]
        if not (calls(scores, aten.baddbmm.default) and only_user(scores) and arguments(scores)["beta"] == 0):
            continue
        query, transposed, scale = (arguments(scores)[name] for name in ("batch1", "batch2", "alpha"))
        (batch, width, tokens), dtype = info(transposed)
        if info(value) != ((batch, tokens, width), dtype) or info(product).dtype != dtype or not info(scores).nbytes:
            continue
        key = insert(product, aten.transpose.int, transposed, 1, 2, like=info(value))
        parts = [insert(product, aten.unsqueeze.default, one, 0, like=_with_batch(one)) for one in (query, key, value)]
        attention = aten.scaled_dot_product_attention.default
        attended = insert(product, attention, *parts, scale=float(scale), like=_with_batch(product))
        replace(product, aten.squeeze.dim, attended, 0)


def _with_batch(node: fx.Node) -> Info:
    return Info((1, *info(node).shape), info(node).dtype)
