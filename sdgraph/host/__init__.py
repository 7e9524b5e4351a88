"""The machine that sdgraph runs on: files, logs, memory and the disk cache. No torch."""
