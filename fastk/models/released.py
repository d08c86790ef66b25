"""Loads the checkpoints that the authors of FLIP and ViTAF released into their configs."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from fastk.errors import UserError, format_list
from fastk.models.fas_model import FASModel

# The components that adapters insert into state-dict keys.
ADAPTER_KEY_PATTERN = re.compile(r"\.(module|parametrizations)(?=\.)|\.original$")
KEY_REPLACEMENTS: dict[str, Any] = {  # applied in order
    r"^module\.": "",
    r"^(backbone\.vit|model\.visual)\.": "vit.",
    r"^vit\.conv1": "backbone.stem.patches",
    r"^vit\.class_embedding": "backbone.stem.class_token",
    r"^vit\.positional_embedding": "backbone.stem.positions",
    r"^vit\.ln_pre": "backbone.stem.norm",
    r"^vit\.ln_post": "backbone.pool.vit.ln_post",
    r"^vit\.proj$": "backbone.pool.projection",
    r"^vit\.blocks\.(\d+)\.adapt(\d)(\d)": lambda m: (
        f"adapters.ensemble.sites.{2 * int(m[1]) + int(m[2]) - 1}.bottlenecks.{int(m[3]) - 1}"
    ),
    r"down_project": "0",
    r"up_project": "2",
    r"^vit\.blocks\.(\d+)\.(gamma|beta)": r"adapters.fwt.layers.\1.\2",
    r"^vit\.(transformer\.res)?blocks": "backbone.blocks",
    r"^vit\.(cls_token|pos_embed|patch_embed)": r"backbone.stem.vit.\1",
    r"^vit\.norm": "backbone.pool.norm",
    r"^model\.transformer\.resblocks": "text_encoder.blocks",
    r"^model\.ln_final": "text_encoder.norm",
    r"^model\.text_projection": "text_encoder.projection",
    r"^model\.logit_scale": "head.log_scale",
    r"^model\.": "text_encoder.",
    r"^embedder\.bottleneck_layer(_fc|\.0)": "head.embed.0",
    r"^classifier\.classifier_layer": "head.classifier",
    r"^image_mlp\.(layer|bn)(\d)": lambda m: (
        f"losses.simclr.projector.{3 * int(m[2]) - 3 + (m[1] == 'bn')}"
    ),
}
# These tensors do not affect scores, so either the model or the checkpoint may lack them.
OPTIONAL_PREFIXES = ("losses.", "vit.head.", "backbone.pool.projection")
TRAINING_DATA_NOTE = "{} is a released checkpoint. fastk cannot tell what data it was trained on."
PROMPT_NOTE = (
    " It was trained with its authors' sentences, and gives their scores only with those as "
    "model.prompts.classes.live and .spoof."
)


def _read_checkpoint(file: Path) -> dict[str, Tensor]:
    """Returns the state dict. Unpickles only tensors, built-in values and NumPy scalars."""
    create_scalar = np.float64().__reduce__()[0]
    # NumPy 1, which wrote the checkpoints, pickled this function under another module name.
    allowed: list[Any] = [create_scalar, (create_scalar, "numpy.core.multiarray.scalar"), np.dtype]
    allowed += [type(np.dtype(dtype)) for dtype in (np.float64, np.float32, np.int64)]
    try:
        with torch.serialization.safe_globals(allowed):
            weights = torch.load(file, "cpu", weights_only=True)["state_dict"]
        return {name: tensor.float() for name, tensor in weights.items()}
    except pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, AttributeError:
        raise UserError(
            f"{file} is not a FLIP or ViTAF checkpoint, is corrupt, or contains code, which fastk "
            "does not execute. load_from takes such a checkpoint, or a run directory."
        ) from None


def _convert_checkpoint(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames the keys to fastk's, and adds the normalisation that both methods trained with."""
    weights = {
        "backbone.mean": torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1),
        "backbone.std": torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1),
    }
    for name, tensor in checkpoint.items():
        for pattern, replacement in KEY_REPLACEMENTS.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor.flatten() if name.startswith("adapters.fwt") else tensor
    return weights


def load_released_checkpoint(model: FASModel, file: Path) -> tuple[set[str], str]:
    """Loads a released FLIP or ViTAF checkpoint from `file` into `model`.

    Returns:
        The state-dict keys that were loaded, and a note for the user.

    Raises:
        UserError: A tensor that affects scores is missing, unexpected or of the wrong shape.
    """
    weights = _convert_checkpoint(_read_checkpoint(file))
    state = model.state_dict()
    state_keys = {ADAPTER_KEY_PATTERN.sub("", key): key for key in state}
    matched = {
        name: tensor
        for name, tensor in weights.items()
        if name in state_keys and state[state_keys[name]].shape == tensor.shape
    }
    mismatched = [
        name
        for name in state_keys | weights
        if name not in matched and not name.startswith(OPTIONAL_PREFIXES)
    ]
    if mismatched:
        raise UserError(
            f"{file} does not fit this config. Use flip_v, flip_it, flip_mcl, vit or "
            "vitaf/released, whichever it was trained as. These tensors differ:"
            f"{format_list(mismatched, 5)}"
        )
    if "ensemble" in model.adapters and not model.adapters["ensemble"].sites[0].summed:
        raise UserError(
            f"The adapters of {file} are summed, so it needs the config vitaf/released."
        )
    loaded = {state_keys[name]: tensor for name, tensor in matched.items()}
    model.load_state_dict(loaded, strict=False)
    note = TRAINING_DATA_NOTE.format(file)
    if model.prompts:
        note += PROMPT_NOTE
    return set(loaded), note
