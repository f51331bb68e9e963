"""What lies on disk: sources, shards, Zarr stores, scores and checkpoints."""
