"""The `train` stage. `supervisor` runs on the driver; `rank` sets up each rank, and `loop` is what the ranks do."""
