"""The HTTP server. Private."""
