"""One file per way of making a program. Private."""
