"""Finding a model's files, and reading its yaml. No torch."""
