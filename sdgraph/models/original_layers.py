"""Finds where each layer of a transformer's file went in diffusers' network, so that a LoRA may use the file's names.

A builder renames layers, splits fused ones by rows, and swaps the halves of some. To learn what it did, it is run once
more on stand-ins for the weights, whose values are the numbers of their own layer and row.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

import torch

from sdgraph.formats.contents import Part

from .builders import BUILDERS
from .checkpoint import read_weights, under
from .lora_math import Rows

_ROWS_PER_LAYER = 1 << 24


class Piece(NamedTuple):
    path: str  # of a layer in diffusers' network
    rows: Rows  # the rows of the file's layer that it has


def original_layers(transformer: Part) -> dict[str, list[Piece]]:
    """By the path of each layer in the file, without the file's prefix."""
    weights = under(read_weights(transformer.path), transformer.prefix)
    layers = [key for key, weight in weights.items() if key.endswith(".weight") and weight.dim()]
    for number, key in enumerate(layers):
        values = number * _ROWS_PER_LAYER + torch.arange(len(weights[key]))
        weights[key] = values.view(-1, *[1] * (weights[key].dim() - 1))
    found = defaultdict(list)
    for key, values in BUILDERS[transformer.kind](weights, {})[0].items():
        if key.endswith(".weight") and values.dtype == torch.int64:
            number, rows = int(values.flatten()[0]) // _ROWS_PER_LAYER, values.flatten() % _ROWS_PER_LAYER
            cuts = [0, *((rows.diff() != 1).nonzero().flatten() + 1).tolist(), len(rows)]
            runs = tuple((int(rows[start]), end - start) for start, end in itertools.pairwise(cuts))
            found[layers[number].removesuffix(".weight")].append(Piece(key.removesuffix(".weight"), runs))
    return dict(found)
