"""The stages of the pipeline. Each is a module with a plain `run(config)`."""
