"""What lies on disk: sources, shards, Zarr stores, manifests and checkpoints."""
