"""Training: the runner, the loop, steps and checkpoints."""
