"""The pipelines, which turn a request into pictures. Private."""
