"""Find the images that a classifier should not be trusted on."""
