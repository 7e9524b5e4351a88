"""Progress events and the data of `--report`. No torch."""
