"""A third-party ONNX file as a frozen backbone. Its bytes are saved with a run's weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.backbones.backbone import Backbone
from fastk.registry import BACKBONES
from fastk.runtime.onnx_sessions import open_session

# Sessions are not module attributes, because they cannot be copied or pickled.
SESSIONS = WeakKeyDictionary[nn.Module, Any]()


class OnnxGraph(nn.Module):
    """From normalised RGB images [B, 3, H, W] to one flattened output of the graph."""

    content: Tensor

    def __init__(self, content: bytes, channels: str, layout: str, output: int) -> None:
        super().__init__()
        self.channels = channels
        self.layout = layout
        self.output = output
        self.register_buffer("content", torch.tensor(np.frombuffer(content, np.uint8)))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if (content := state.get(f"{prefix}content")) is not None:
            self.content = torch.empty_like(content, device=self.content.device)
            SESSIONS.pop(self, None)
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, images: Tensor) -> Tensor:
        if torch.compiler.is_exporting() or torch.jit.is_tracing() or not len(self.content):
            raise UserError(
                "An OnnxModel only runs in ONNX Runtime: it is not exported or counted."
            )
        if self not in SESSIONS:
            SESSIONS[self] = open_session(self.content.cpu().numpy().tobytes())
        session = SESSIONS[self]
        (graph_input,) = session.get_inputs()
        x = images.flip(1) if self.channels == "bgr" else images
        if self.layout == "nhwc":
            x = x.movedim(1, -1)
        pixels = x.detach().float().cpu().numpy()
        has_batch_size_one = graph_input.shape[0] == 1
        batches = pixels[:, None] if has_batch_size_one else [pixels]
        outputs = []
        for batch in batches:
            output = session.run(None, {graph_input.name: batch})[self.output]
            outputs.append(output.reshape(len(batch), -1))
        return torch.tensor(np.concatenate(outputs), dtype=torch.float32, device=images.device)


def _read_onnx_file(file: str) -> bytes:
    import onnx

    try:
        return onnx.load(Path(file).expanduser()).SerializeToString()  # with any external data
    except Exception as error:  # protobuf's errors have no other base
        raise UserError(f"{file} cannot be read as an ONNX file: {error}") from None


@BACKBONES.register_module()
class OnnxModel(Backbone):
    """An ONNX file with one float input: images [B, 3, H, W] to its output, as [B, width].

    An ONNX file does not specify its preprocessing, and a mismatch gives wrong scores without an
    error. Therefore the first six options have no default.

    Args:
        pretrained: The file.
        crop: The options of `protocol.crop` that the model was trained with. They override it.
        input_size: The images' width and height in pixels.
        channels: "rgb" or "bgr".
        pixel_range: The value of white, before `mean` and `std`: usually 1 or 255.
        width: The number of output values per image.
        mean: The mean of each channel, in the order of `channels` and the units of `pixel_range`.
        std: The standard deviation of each channel, in the same order and units.
        layout: "nchw" or "nhwc".
        output: The zero-based index of the graph output to use.
    """

    def __init__(
        self,
        pretrained: str | None,
        crop: Mapping[str, Any],
        input_size: int,
        channels: str,
        pixel_range: float,
        width: int,
        mean: Sequence[float] = (0, 0, 0),
        std: Sequence[float] = (1, 1, 1),
        layout: str = "nchw",
        output: int = 0,
    ) -> None:
        if channels not in ("rgb", "bgr") or layout not in ("nchw", "nhwc"):
            raise UserError(
                f"OnnxModel has {channels=} and {layout=}; expected channels 'rgb' or 'bgr', and "
                "layout 'nchw' or 'nhwc'."
            )
        if len(mean) != 3 or len(std) != 3 or min(pixel_range, *std) <= 0:
            raise UserError(
                f"OnnxModel has {mean=}, {std=} and {pixel_range=}; expected three values each in "
                "mean and std, and std and pixel_range above 0."
            )
        if not crop.keys() & {"scale", "margin"}:
            raise UserError(
                f"OnnxModel has crop={dict(crop)}; expected a `scale` for a box crop, or a "
                "`margin` for an aligned crop."
            )
        content = _read_onnx_file(pretrained) if pretrained else b""
        if channels == "bgr":  # Backbone normalises RGB images
            mean, std = mean[::-1], std[::-1]
        super().__init__(
            nn.Identity(),
            [OnnxGraph(content, channels, layout, output)],
            nn.Identity(),
            width=width,
            input_size=input_size,
            mean=[value / pixel_range for value in mean],
            std=[value / pixel_range for value in std],
        )
        self.crop = {"scale": None, "square": None, **crop}
        if pretrained:
            try:
                actual_width = self(torch.zeros(2, 3, input_size, input_size)).shape[1]
            except Exception as error:  # ONNX Runtime's errors have no other base
                raise UserError(
                    f"{pretrained} does not take one input of float images of {input_size} pixels "
                    f"as {layout}, or has no output {output}: {error}"
                ) from None
            if actual_width != width:
                raise UserError(
                    f"{pretrained} outputs {actual_width} values per image, but {width=}."
                )
