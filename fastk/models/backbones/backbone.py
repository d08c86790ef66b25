"""The base of every backbone."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import chain
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.text_encoder import TEXT_ENCODER_ADVICE, TextEncoder


@dataclass
class Segments:
    """A library's model, divided for `Backbone`."""

    stem: nn.Module
    blocks: list[nn.Module]
    pool: nn.Module
    layout: dict[str, Any] = field(default_factory=dict)  # Backbone's arguments about the blocks


def check_input_size(input_size: object, minimum: int = 1) -> None:
    """Raises unless `input_size` is None or an integer of at least `minimum` pixels."""
    if input_size is not None and (type(input_size) is not int or input_size < minimum):
        raise UserError(f"{input_size=}; expected a whole number of pixels, at least {minimum}.")


def check_normalization(mean: object, std: object) -> None:
    """Raises unless each of `mean` and `std` is None or has three values."""
    for key, statistic in (("mean", mean), ("std", std)):
        is_triple = isinstance(statistic, Sequence) and len(statistic) == 3
        if statistic is not None and not is_triple:
            raise UserError(f"{key}={statistic!r}; expected three numbers, for R, G and B.")


def copy_with_submodules(model: nn.Module, members: Collection[str]) -> nn.Module:
    """Returns a shallow copy of `model` that keeps only the named children and parameters.

    The other children become identities, so the model's own methods run only these layers.
    """
    model_copy = copy(model)
    model_copy._modules = {
        name: child if name in members else nn.Identity() for name, child in model._modules.items()
    }
    model_copy._parameters = {
        name: parameter if name in members else None
        for name, parameter in model._parameters.items()
    }
    model_copy._buffers = {**model._buffers}
    return model_copy


def _apply_adapter(adapter: nn.Module, output: Tensor, module_input: Tensor) -> Tensor:
    if getattr(adapter, "reads_input", False):
        return adapter(output, module_input)
    return adapter(output)


class AdapterWrapper(nn.Module):
    """Runs a module and then an adapter. FASModel owns the adapter, so it is not a child here."""

    bypassed = False

    def __init__(self, module: nn.Module, adapter: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.adapter = (adapter,)  # a tuple is not registered as a submodule

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if self.bypassed:
            return output
        # transformers passes an attention's input by keyword, and returns (output, weights).
        module_input = args[0] if args else kwargs["hidden_states"]
        if isinstance(output, tuple):
            return _apply_adapter(self.adapter[0], output[0], module_input), *output[1:]
        return _apply_adapter(self.adapter[0], output, module_input)


class Backbone(nn.Module):
    """The base class of image encoders: from RGB [B, 3, H, W] in 0..1 to features [B, width].

    It runs in segments: `stem`, each of `blocks`, and `pool`. It can stop after any segment and
    continue later, which lets the engine compute a frozen prefix once.

    Args:
        stem: Maps normalised images to the first block's input.
        blocks: Each gives tokens [B, N, token_width], or feature maps [B, C, H, W].
        pool: Maps the last block's output to [B, width].
        width: The size of the pooled feature.
        input_size: The images' width and height in pixels.
        mean: The mean of each colour channel. The backbone normalises images itself.
        std: The standard deviation of each colour channel.
        token_width: The size of a token, if the blocks give tokens.
        feature_maps: Whether the blocks give feature maps.
        branches: The names of a block's children that end its residual branches.
        sublayers: The names of a block's attention and MLP.
        prefix_token_count: The number of class and register tokens before the patch tokens.
    """

    mean: Tensor
    std: Tensor
    antialias = True  # whether a branch's crop is downscaled with antialiasing
    crop: Mapping[str, Any] = MappingProxyType({})  # replaces these keys of `protocol.crop`
    # The current state-dict key for each key that an earlier run format stored differently.
    renamed_keys: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self,
        stem: nn.Module,
        blocks: Iterable[nn.Module],
        pool: nn.Module,
        *,
        width: int,
        input_size: int,
        mean: Sequence[float],
        std: Sequence[float],
        token_width: int | None = None,
        feature_maps: bool = False,
        branches: Sequence[str] = (),
        sublayers: Sequence[str] = ("attn", "mlp"),
        prefix_token_count: int = 1,
    ) -> None:
        super().__init__()
        self.stem = stem
        self.blocks = nn.ModuleList(blocks)
        self.pool = pool
        self.width = width
        self.input_size = input_size
        self.token_width = token_width
        self.feature_maps = feature_maps
        self.branches = branches
        self.sublayers = sublayers
        self.prefix_token_count = prefix_token_count
        self.register_buffer("mean", torch.tensor(mean).reshape(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).reshape(3, 1, 1))
        self.block_adapters: list[list[nn.Module]] = [[] for _ in self.blocks]
        # FASModel sets this when nothing but `pool` reads the last block's output.
        self.pooled_only = False

    @property
    def segments(self) -> list[nn.Module]:
        return [self.stem, *self.blocks, self.pool]

    def block_indices(self, blocks: Sequence[int] | None) -> tuple[int, ...]:
        """Returns sorted indices from 0. None means all; negative numbers count from the end."""
        count = len(self.blocks)
        if blocks is None:
            return tuple(range(count))
        if not isinstance(blocks, Sequence) or any(i not in range(-count, count) for i in blocks):
            raise UserError(f"blocks={blocks}; this backbone needs a list from 0..{count - 1}.")
        return tuple(sorted({range(count)[index] for index in blocks}))

    def require_tokens(self, component: object) -> int:
        """Returns the token width, or raises an error that names `component` if there are none."""
        if self.token_width is None:
            raise UserError(f"{type(component).__name__} needs a ViT: this backbone has no tokens.")
        return self.token_width

    def require_branches(self, component: object) -> int:
        """As `require_tokens`, but also raises if a block has no separate residual branches."""
        token_width = self.require_tokens(component)
        if not self.branches:
            raise UserError(
                f"{type(component).__name__} needs a ViT whose blocks run attention and then an "
                f"MLP; this backbone's are {type(self.blocks[0]).__name__}."
            )
        return token_width

    def attach(self, adapter: nn.Module, index: int, branch: str | None = None) -> None:
        """Runs `adapter` on a block's output, or on that of its submodule `branch`, such as "mlp".

        An adapter that sets `reads_input = True` is called as `adapter(output, input)`.
        """
        if branch is None:
            self.block_adapters[index].append(adapter)
        else:
            block = self.blocks[index]
            block.set_submodule(branch, AdapterWrapper(block.get_submodule(branch), adapter))

    def get_attached_adapters(self) -> set[nn.Module]:
        """Returns every module that was passed to `attach`."""
        wrapped = (wrapper.adapter[0] for wrapper in self._find_wrappers())
        return {*wrapped, *chain.from_iterable(self.block_adapters)}

    def _find_wrappers(self) -> list[AdapterWrapper]:
        return [module for module in self.modules() if isinstance(module, AdapterWrapper)]

    @contextmanager
    def bypass_adapters(self) -> Iterator[None]:
        """Within the context, the backbone runs without the modules passed to `attach`."""
        wrappers = self._find_wrappers()
        block_adapters = self.block_adapters
        self.block_adapters = [[] for _ in block_adapters]
        for wrapper in wrappers:
            wrapper.bypassed = True
        try:
            yield
        finally:
            self.block_adapters = block_adapters
            for wrapper in wrappers:
                del wrapper.bypassed

    def run_block(self, block: nn.Module, x: Tensor, for_pool: bool) -> Tensor:
        """Runs one block. With `for_pool`, a subclass may skip what `pool` does not read."""
        return block(x)

    def run_adapted(
        self, block: nn.Module, adapters: Sequence[nn.Module], x: Tensor, for_pool: bool
    ) -> Tensor:
        """Runs `run_block`, and then applies each of `adapters` to its output."""
        output = self.run_block(block, x, for_pool)
        for adapter in adapters:
            output = _apply_adapter(adapter, output, x)
        return output

    def forward_intermediates(
        self, x: Tensor, start: int, blocks: Collection[int]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Runs the backbone from segment `start`, and collects intermediate outputs.

        Args:
            x: The input of segment `start`: images [B, 3, H, W] if `start` is 0.
            blocks: The indices of the blocks whose output is returned. They may be negative.

        Returns:
            The pooled feature [B, width], and the output of each of `blocks` by its index.
        """
        outputs = {}
        # Block i is segment i + 1, so the slice of segments that ends with it stops at i + 2.
        for stop, index in sorted((self.block_indices([i])[0] + 2, i) for i in blocks):
            x = self(x, start, stop)
            outputs[index] = x
            start = stop
        return self(x, start), outputs

    @torch.no_grad()
    def block_shape(self, index: int) -> torch.Size:
        """Returns a block's output shape for one image: tokens [N, W], or maps [C, H, W]."""
        image = self.mean.new_zeros(1, 3, self.input_size, self.input_size)
        was_training = self.training
        _, outputs = self.eval().forward_intermediates(image, 0, [index])
        self.train(was_training)
        return outputs[index].shape[1:]

    def create_text_encoder(self) -> TextEncoder:
        """Returns the text encoder that was trained with this backbone."""
        raise UserError(
            f"Prompts need a text encoder, and {type(self).__name__} has none. "
            + TEXT_ENCODER_ADVICE
        )

    def forward(self, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Runs `segments[start:stop]`: by default, from images to the pooled feature."""
        for index, segment in list(enumerate(self.segments))[start:stop]:
            if index == 0:
                memory_format = torch.channels_last if self.feature_maps else torch.preserve_format
                x = segment(((x - self.mean) / self.std).to(memory_format=memory_format))
            elif index <= len(self.blocks):
                for_pool = self.pooled_only and index == len(self.blocks)
                x = self.run_adapted(segment, self.block_adapters[index - 1], x, for_pool)
            else:
                x = segment(x)
        return x
