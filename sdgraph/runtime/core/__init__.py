"""What backends and targets build on: device, source, stage, lowering and program."""
