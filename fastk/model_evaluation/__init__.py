"""Evaluates a saved model on labelled data: the commands `test` and `stress`."""
