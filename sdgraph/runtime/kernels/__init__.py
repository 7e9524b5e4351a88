"""C kernels for the CPU, and their Python side. Private."""
