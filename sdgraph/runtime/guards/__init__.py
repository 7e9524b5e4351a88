"""What a graph depends on besides its inputs, and how a change of that is noticed."""
