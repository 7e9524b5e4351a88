"""From a call to a program that answers it."""
