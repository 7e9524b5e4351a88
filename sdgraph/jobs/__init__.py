"""Output files and supervised workers. Private."""
