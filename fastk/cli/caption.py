"""Crop and caption a config's faces into the cache, ahead of training."""

from functools import partial

from fastk.cli import prepare

add_arguments = prepare.add_arguments
run_command = partial(prepare.run_command, captions=True)
