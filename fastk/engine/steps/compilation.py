"""Compiles one transformer block for all layers: three times faster than compiling the model."""

from collections.abc import Callable
from logging import Logger
from typing import Any

import torch
from torch import Tensor

from fastk.models.fas_model import FASModel

INDUCTOR_OPTIONS: dict[str, Any] = {"fallback_random": True}  # eager mode's random numbers
# Guard on hooks, since blocks may have different ones.
DYNAMO_CONFIG = {"recompile_limit": 64, "skip_nnmodule_hook_guards": False}


class CompiledFunction:
    """Runs `function` compiled if `should_compile` accepts its arguments; eagerly on failure."""

    def __init__(
        self, function: Callable[..., Tensor], should_compile: Callable[..., bool], logger: Logger
    ) -> None:
        self.eager = function
        self.should_compile = should_compile
        self.logger = logger
        self.compiled: Callable[..., Tensor] | None
        self.compiled = torch.compile(function, dynamic=False, options=INDUCTOR_OPTIONS)

    def __call__(self, *arguments: Any) -> Tensor:
        if self.compiled and self.should_compile(*arguments):
            try:
                with torch._dynamo.config.patch(DYNAMO_CONFIG):
                    return self.compiled(*arguments)
            except torch._dynamo.exc.TorchDynamoException as error:  # as with no C compiler
                self.compiled = None
                cause = str(error).strip().splitlines()[0]
                self.logger.warning("A block cannot be compiled and runs eagerly: %s", cause)
        return self.eager(*arguments)


def _should_compile_image_block(
    block: object, adapters: object, tokens: Tensor, class_token_only: bool
) -> bool:
    return not class_token_only  # such a block has few operations to fuse


def _should_compile_text_block(block: object, tokens: Tensor, mask: object) -> bool:
    return tokens.requires_grad


def compile_blocks(model: FASModel, logger: Logger) -> None:
    """Compiles transformer blocks. Convolutional blocks all differ, so compiling them is slow."""
    backbone: Any = model.backbone
    if backbone.token_width and not isinstance(backbone.run_adapted, CompiledFunction):
        backbone.run_adapted = CompiledFunction(
            backbone.run_adapted, _should_compile_image_block, logger
        )
        if model.prompts:
            encoder: Any = model.text_encoder
            encoder.run_block = CompiledFunction(
                encoder.run_block, _should_compile_text_block, logger
            )


def restore_blocks(model: FASModel) -> None:
    """Undoes `compile_blocks`, so that `model` accepts any shape and can be copied or exported."""
    vars(model.backbone).pop("run_adapted", None)
    if model.prompts and isinstance(model.text_encoder.run_block, CompiledFunction):
        model.text_encoder.run_block = model.text_encoder.run_block.eager
