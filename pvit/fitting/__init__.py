"""Make a detector from plain rows, with no workspace: splits, rare classes and the threshold."""
