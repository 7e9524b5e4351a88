"""`sdgraph doctor` and `sdgraph selftest`."""
