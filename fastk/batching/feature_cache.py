"""Caches the outputs of frozen components, keyed by code, settings, weights and a probe output."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from operator import call
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastk.cache.claims import fill_missing_entries
from fastk.cache.keys import hash_code, serialize_settings
from fastk.cache.storage import Cache, Entry
from fastk.common.device import enable_mixed_precision, get_inference_batch_size, uses_bf16
from fastk.common.randomness import fork_rng, get_rng_state
from fastk.data.synthetic import generate_probe_images
from fastk.data.views import Views, to_float
from fastk.models.fas_model import FASModel, is_frozen
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.common.progress import create_progress_bar
from fastk.runtime.faces.inputs import Crop
from fastk.structures import Batch, Features

MODULE_INTERNALS = vars(nn.Module()).keys()
PROBE_CAPTION = "A person looks at the camera, and holds up a phone."


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def _get_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}


def _collect_key_parts(modules: Sequence[nn.Module], *parents: nn.Module) -> list[Any]:
    """Returns the values that identify a computation in a cache key.

    Args:
        modules: Contribute their code, attributes and tensors, and those of their submodules.
        parents: Contribute only their code and attributes.
    """
    members = list(parents)
    tensors: list[Tensor] = []
    for module in modules:
        members += module.modules()
        tensors += [*module.parameters(), *module.buffers()]
    classes = [type(member) for member in members]
    structure = hash_code(*classes), [cls.__name__ for cls in classes]
    settings = serialize_settings([_get_attributes(member) for member in members])
    return [structure, settings, *map(_to_numpy, tensors)]


class FeatureCache:
    """Computes the outputs of a model's frozen components once per input.

    Args:
        model: Its frozen components must not change while the cache is in use.
        stored: If False, nothing is written to disk, and no weight of `model` may change.
        shard: Called as `shard(function, keys)`. It runs `function(keys)`, and may first divide
            the keys among processes.

    Attributes:
        depth: The number of leading backbone segments whose output is cached; 0 if none is.
        constant_text: The text feature of each prompt that depends on no input, by prompt name.
    """

    def __init__(
        self, model: FASModel, stored: bool = True, shard: Callable[..., Any] = call
    ) -> None:
        self.model = model
        self.device = model.backbone.mean.device
        self.stored = stored
        self._shard = shard
        self.depth = 0
        self.constant_text: dict[str, Tensor] = {}
        self._image_cache: Cache | None = None
        self._branch_caches: dict[str, Cache] = {}
        self._text_caches: dict[str, Cache] = {}
        if stored:
            self._init_image_cache()
            self._init_branch_caches()
        self._init_text_caches()

    def _init_image_cache(self) -> None:
        backbone = self.model.backbone
        depth = self.model.get_frozen_depth()
        if depth <= 1:  # recomputing a stem is faster than reading its output from disk
            return
        images = self._upload_images(generate_probe_images(backbone.input_size))
        key_parts = [_to_numpy(backbone.mean), _to_numpy(backbone.std)]
        key_parts += _collect_key_parts(backbone.segments[:depth], backbone)
        self._image_cache = self._open_cache(partial(backbone, images, stop=depth), key_parts)
        if self._image_cache:
            self.depth = depth

    def _init_branch_caches(self) -> None:
        for name, branch in self.model.branches.items():
            if is_frozen(branch):
                images = self._upload_images(generate_probe_images(branch.backbone.input_size))
                if cache := self._open_cache(partial(branch, images), _collect_key_parts([branch])):
                    self._branch_caches[name] = cache

    def _init_text_caches(self) -> None:
        model = self.model.eval()
        frozen_prompts = model.get_frozen_prompts()
        for name, prompt in model.prompts.items():
            if not prompt.reads and (name in frozen_prompts or not self.stored):
                with torch.no_grad(), enable_mixed_precision(self.device):
                    self.constant_text[name] = self._encode_text(name, None).float()
            elif name in frozen_prompts and self.stored:
                tokens = model.text_encoder.tokenize([PROBE_CAPTION])
                key_parts = _collect_key_parts([model.text_encoder, prompt])
                if cache := self._open_cache(partial(self._encode_text, name, tokens), key_parts):
                    self._text_caches[name] = cache

    def _upload_images(self, pixels: np.ndarray) -> Tensor:
        """Converts uint8 [B, H, W, 3] to floats [B, 3, H, W] in 0..1 on the device."""
        return to_float(torch.from_numpy(pixels).to(self.device))

    @torch.no_grad()
    def _open_cache(self, probe: Callable[[], Tensor], key_parts: Sequence[Any]) -> Cache | None:
        """Returns the cache for a computation, or None if it draws random numbers in training."""
        was_training = self.model.training
        self.model.train()
        with fork_rng(0):
            initial_rng_state = get_rng_state(self.device)
            output = _to_numpy(probe())
            is_random = get_rng_state(self.device) != initial_rng_state
        self.model.train(was_training)
        if is_random:
            return None
        precision = self.device.type, uses_bf16(self.device)
        return Cache.from_behavior("features", output, precision, *key_parts)

    def _fill_cache[T](
        self, cache: Cache, inputs: Mapping[str, T], encode_batch: Callable[[list[T]], Entry]
    ) -> None:
        """Computes the entries that are missing from `cache`.

        Args:
            inputs: The input of each entry, by cache key.
            encode_batch: Maps a list of inputs to named arrays with one row per input.
        """
        is_image_cache = cache not in self._text_caches.values()
        batch_size = get_inference_batch_size(self.device, through_backbone=is_image_cache)
        description = "Encoding images" if is_image_cache else "Encoding captions"

        def fill_batch(keys: Sequence[str]) -> None:
            arrays = encode_batch([inputs[key] for key in keys])
            for row, key in enumerate(keys):
                cache.put(key, **{name: array[row] for name, array in arrays.items()})

        def fill_entries(keys: Sequence[str]) -> None:
            missing_keys = [key for key in keys if cache.get(key) is None]
            with create_progress_bar(description, len(missing_keys), "item") as bar:
                fill_missing_entries(cache, missing_keys, batch_size, fill_batch, bar.update)

        self.model.eval()
        with torch.no_grad(), enable_mixed_precision(self.device):
            self._shard(fill_entries, list(inputs))

    def cache_images(
        self, crops: Sequence[Crop], views: Views, targets: np.ndarray | None
    ) -> Callable[..., np.ndarray]:
        """Caches the output of the backbone's frozen prefix for each fixed view of each crop.

        Args:
            crops: N face crops.
            views: The augmentation pipelines, and the number of fixed views.
            targets: Each crop's (label, attack), [N, 2]. Only a relabelling augmentation reads it.

        Returns:
            `load_row(row, name="feature")`, where `row = crop_index * fixed_views + view_index`.
            It returns the features [pipelines, ...], or for "target" the targets [pipelines, 2].
        """
        cache = self._image_cache
        assert cache
        view_count = views.fixed_views or 1
        pipeline_indices = range(len(views.pipelines))
        if views.relabels and targets is not None:
            crop_targets = targets.tolist()
        else:
            crop_targets = [[1, 0]] * len(crops)  # constant, so that keys do not depend on labels
        augmentation_key = ""
        if view_count > 1:
            probe_output = views.augment_probe_images(self.model.backbone.input_size)
            key_parts = _collect_key_parts(views.pipelines)
            augmentation_key = Cache.from_behavior("views", probe_output, *key_parts).directory.name

        def compute_key(crop_index: int, view_index: int, pipeline_index: int) -> str:
            content = crops[crop_index].content
            if view_index == 0:  # not augmented
                return content
            target = crop_targets[crop_index]
            return hash_values(content, augmentation_key, view_index, pipeline_index, target)

        def encode_batch(batch: list[tuple[int, int, int]]) -> Entry:
            view_pixels = []
            view_targets = []
            with torch.autocast(self.device.type, enabled=False):
                for crop_index, view_index, pipeline_index in batch:
                    pixels, new_targets = views.draw_fixed_view(
                        crops[crop_index].image, view_index, crop_targets[crop_index]
                    )
                    view_pixels.append(pixels[pipeline_index])
                    view_targets.append(new_targets[pipeline_index])
            images = self._upload_images(np.stack(view_pixels))
            features = self.model.backbone(images, stop=self.depth)
            return {"feature": _to_numpy(features), "target": np.stack(view_targets)}

        def load_row(row: int, name: str = "feature") -> np.ndarray:
            crop_index, view_index = divmod(row, view_count)
            if name == "target" and view_index == 0:
                # Runs with different labels share the entry of a crop that is not augmented.
                return np.array([crop_targets[crop_index]] * len(pipeline_indices))
            keys = [compute_key(crop_index, view_index, index) for index in pipeline_indices]
            return np.stack([cache.require(key, name) for key in keys])

        index_tuples = product(range(len(crops)), range(view_count), pipeline_indices)
        inputs = {compute_key(*indices): indices for indices in index_tuples}
        self._fill_cache(cache, inputs, encode_batch)
        return load_row

    def cache_branch(self, name: str, crops: Sequence[Crop]) -> Callable[[int], np.ndarray]:
        """Caches the features of the branch `name`, if it is frozen.

        Returns:
            A function from an index into `crops` to the feature [width], or to the branch's uint8
            input [H, W, 3] if the branch is not cached.
        """
        cache = self._branch_caches.get(name)
        if not cache:
            return lambda row: crops[row].load_input(name)

        def encode_batch(batch: list[Crop]) -> Entry:
            images = self._upload_images(np.stack([crop.load_input(name) for crop in batch]))
            return {"feature": _to_numpy(self.model.branches[name](images))}

        self._fill_cache(cache, {crop.content: crop for crop in crops}, encode_batch)
        return lambda row: cache.require(crops[row].content, "feature")

    def _encode_text(self, prompt_name: str, captions: Tensor | None) -> Tensor:
        placeholder = torch.empty(0, device=self.device)  # a cached prompt reads no image
        if captions is not None:
            captions = captions.to(self.device)
        batch = Batch(placeholder, captions=captions)
        prompt = self.model.prompts[prompt_name](Features(placeholder), batch)
        return prompt if isinstance(prompt, Tensor) else self.model.text_encoder(prompt)

    def cache_captions(self, tokens: np.ndarray) -> dict[str, Callable[[int], np.ndarray]]:
        """Caches the text features of each frozen prompt that reads captions.

        Args:
            tokens: Padded caption tokens [N, L].

        Returns:
            By prompt name, a function from a row index of `tokens` to the feature [text_width].
        """
        encoder = self.model.text_encoder
        keys = [hash_values(row) for row in encoder.pad_tokens(torch.tensor(tokens)).numpy()]

        def encode_batch(prompt_name: str, batch: list[np.ndarray]) -> Entry:
            padded = encoder.trim_padding(torch.from_numpy(np.stack(batch)))
            return {"feature": _to_numpy(self._encode_text(prompt_name, padded))}

        def load_row(cache: Cache, row: int) -> np.ndarray:
            return cache.require(keys[row], "feature")

        inputs = dict(zip(keys, tokens, strict=True))
        for name, cache in self._text_caches.items():
            self._fill_cache(cache, inputs, partial(encode_batch, name))
        return {name: partial(load_row, cache) for name, cache in self._text_caches.items()}
