"""Capture by block: a module's own Python runs, and only its repeated blocks are replayed.

For the time of one call, each block's `forward` is replaced by a `Block`, which has a dispatcher of its own. Whatever
lies between the blocks stays Python: step caches, offloading hooks, a branch on a tensor's value. A block that can't
be captured is treated in the same way, with its submodules as blocks.
"""
