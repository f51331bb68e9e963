"""The parts of stage two: the starting network, the batches, the objective and the loop."""
