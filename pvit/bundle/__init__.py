"""A deployable detector: its format, writing, loading and detecting. `format` needs no torch."""
