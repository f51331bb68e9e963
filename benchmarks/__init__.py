"""Side-by-side timings of pvit and its peers: `python -m benchmarks`."""
