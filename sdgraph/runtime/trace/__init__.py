"""From a module to an FX graph of ATen operators."""
