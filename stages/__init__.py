"""The stages of the pipeline. Each is a module whose `run` does its command's work."""
