"""Running an ONNX graph on the CPU, or on a CUDA device."""

import re
from pathlib import Path
from typing import Any

import cv2
import onnxruntime

from fastk.errors import UserError
from fastk.runtime.common.forking import register_thread_pool_owner

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def _select_providers(device: str | None) -> list[Any]:
    if device is None or re.fullmatch(r"cpu(:0)?", device):
        return [CPU_PROVIDER]
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise UserError(f"device={device!r} cannot run an export; expected cpu, cuda or cuda:N.")
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise UserError(
            f"device={device!r} needs ONNX Runtime's {CUDA_PROVIDER}, which is not installed. "
            "Install onnxruntime-gpu in place of onnxruntime, or set device=cpu."
        )
    # TF32 has a 10-bit mantissa, and the export's agreement with its run was checked in float32.
    return [(CUDA_PROVIDER, {"device_id": int(match[1] or 0), "use_tf32": 0}), CPU_PROVIDER]


def open_session(
    graph: Path | bytes, threads: int | None = None, device: str | None = None
) -> onnxruntime.InferenceSession:
    """Opens a graph, given as a file or as bytes. By default it uses as many threads as OpenCV."""
    onnxruntime.disable_telemetry_events()  # the program may have imported it before fastk
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or cv2.getNumThreads()  # respects a container's limit
    # Idle threads would otherwise keep spinning, on the cores that other work needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = _select_providers(device)
    session = onnxruntime.InferenceSession(graph, options, providers)
    # ONNX Runtime falls back to the CPU if a provider fails to initialise.
    if providers != [CPU_PROVIDER] and CUDA_PROVIDER not in session.get_providers():
        raise UserError(
            f"device={device!r} cannot be used: ONNX Runtime's {CUDA_PROVIDER} failed to "
            "initialise. Check the GPU driver, CUDA and cuDNN, or set device=cpu."
        )
    register_thread_pool_owner(session)
    return session


def remove_fixed_shapes(file: Path) -> bytes:
    """Returns the graph without its declared shapes, so that it accepts any input size."""
    import onnx

    model = onnx.load(file)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        value.type.tensor_type.ClearField("shape")
    return model.SerializeToString()
