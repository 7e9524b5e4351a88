"""The last rungs of every ladder, which need no backend."""

EAGER = "eager"  # the untouched module, on the device
HOST = "cpu"  # the untouched module, on the CPU in place of the device
