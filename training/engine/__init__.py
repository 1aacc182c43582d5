"""One training step: forward, backward and the optimiser."""
