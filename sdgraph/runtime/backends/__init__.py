"""The backends that suit several kinds of device. The others are in `targets/`."""
