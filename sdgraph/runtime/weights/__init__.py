"""Finding a module's weights, noticing changes, and packed copies."""
