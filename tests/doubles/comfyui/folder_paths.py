"""This folder stands in for ComfyUI: the few names that the nodes use, behaving as they do in version 0.33."""
