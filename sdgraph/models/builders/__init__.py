"""A builder for each kind of network in `formats/contents.py`.

A builder takes a network's weights as a file names them. It returns them under the names of diffusers or transformers,
together with a constructor for the network. Sizes come from the weights' shapes. The settings that shapes don't show
are those of the published models.
"""

from . import autoencoders, denoisers, encoders, ltx2, minimax_h3
from .keys import Builder

BUILDERS: dict[str, Builder] = {
    **denoisers.BUILDERS,
    **encoders.BUILDERS,
    **autoencoders.BUILDERS,
    **ltx2.BUILDERS,
    **minimax_h3.BUILDERS,
}
