"""Stock diffusers pipelines from tiny configs. `python -m tests.census` prints their table for docs/library.md."""
