"""The liveness challenge: random head turns, while the passive model judges the same face."""
