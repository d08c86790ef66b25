"""Traces a run's model to a float ONNX graph."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, DeduplicateHashedInitializersPass
from onnxscript.optimizer import optimize
from onnxscript.rewriter import RewriteRule
from torch import Tensor, nn

from fastk.batching.feature_cache import FeatureCache
from fastk.data.views import to_float
from fastk.errors import UserError
from fastk.models.fas_model import FASModel
from fastk.models.joint_encoding import encode_crops_jointly
from fastk.models.texture_term import create_texture_term
from fastk.runs.saved_run import SavedRun
from fastk.runtime.export import PRESENT_SUFFIX, TEXTURE_GRAPH_FILE
from fastk.structures import Batch

OPSET = 20
# With the default limit, even a constant prompt would keep the whole token embedding table.
MAX_FOLDED_ELEMENTS = 2**28


class ScoringModule(nn.Module):
    """A model as one function from crops to scores. Its constant prompts are encoded once."""

    def __init__(self, model: FASModel, outputs_texture: bool) -> None:
        super().__init__()
        self.model, self.outputs_texture = model, outputs_texture
        self.constant_text = FeatureCache(model, stored=False).constant_text
        self.eval()

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        """RGB uint8 [B, size, size, 3], the same for each branch, and any caption tokens -> [B].

        Before the tokens, each further modality adds uint8 [B, size, size, 1] and its mask [B].
        With `outputs_texture`, the texture term [B] follows the scores.
        """
        image_input_count = 1 + len(self.model.branches)
        # Cast first, since TensorRT cannot transpose uint8.
        images, *branch_images = (to_float(crops.float()) for crops in inputs[:image_input_count])
        branches = dict(zip(self.model.branches, branch_images, strict=True))
        other_inputs = iter(inputs[image_input_count:])
        planes, present = {}, {}
        for name in self.model.modalities[1:]:
            planes[name] = to_float(next(other_inputs).float())[None]
            present[name] = next(other_inputs)
        captions = next(other_inputs, None)
        batch = Batch(
            images[None],
            captions=captions,
            constant_text=self.constant_text,
            branches=branches,
            planes=planes,
            present=present,
        )
        features = self.model(encode_crops_jointly(self.model, batch))
        if self.outputs_texture:
            return [features.scores, self.model.head.compute_texture_term(features.branches)]
        return [features.scores]


def _build_branchless_prelu(op: Any, x: Any, slope: Any) -> Any:
    """ONNX Runtime's PRelu tests each value's sign, which takes half of MiniFASNet's time."""
    positive = op.Relu(x)
    return op.Add(positive, op.Mul(op.Sub(x, positive), slope))


def _extract_texture_graph(model: ir.Model, input_names: Sequence[str]) -> ir.Model:
    """Removes the last output of `model`, and returns the model that computes only that."""
    graph = model.graph
    inputs = [value for value in graph.inputs if value.name in input_names]
    for node in graph:  # the tracer reads the batch size from any input
        is_batch_size = node.op_type == "Shape" and node.attributes.get_int("end") == 1
        if is_batch_size and node.inputs[0] in graph.inputs:
            node.replace_input_with(0, inputs[0])
    subgraph = ir.convenience.extract(graph, inputs, [graph.outputs.pop()])
    return ir.Model(subgraph, ir_version=model.ir_version)


def write_graph(run: SavedRun, file: Path) -> None:
    """Writes the model of `run` to `file`, with a dynamic batch size.

    The inputs are `crops`, one per branch, two per further modality, and `captions` if the model
    reads them. The output is `scores`. A pretrained detector's texture term is written beside it.
    """
    texture_term = create_texture_term(run.model)
    # The batch size is 3: the tracer treats 1 as a constant, and equates 2 with the class count.
    sizes = {"crops": run.size} | {name: spec.size for name, spec in run.branch_inputs.items()}
    inputs = {
        name: torch.zeros(3, size, size, 3, dtype=torch.uint8) for name, size in sizes.items()
    }
    for name in run.modalities[1:]:
        inputs[name] = torch.zeros(3, run.size, run.size, 1, dtype=torch.uint8)
        inputs[name + PRESENT_SUFFIX] = torch.ones(3, dtype=torch.bool)
    if run.reads_captions:
        inputs["captions"] = torch.zeros(3, run.model.text_encoder.context_length, dtype=torch.long)
    try:
        program = torch.onnx.export(
            ScoringModule(run.model, bool(texture_term)),
            tuple(inputs.values()),
            input_names=[*inputs],
            output_names=["scores", "texture"] if texture_term else ["scores"],
            dynamic_shapes=[tuple({0: "batch"} for _ in inputs)],
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"A component of this model cannot be exported to ONNX: {cause}") from None
    assert program is not None
    optimize(
        program.model, input_size_limit=MAX_FOLDED_ELEMENTS, output_size_limit=MAX_FOLDED_ELEMENTS
    )
    prelu = RewriteRule(lambda op, x, slope: op.PRelu(x, slope), _build_branchless_prelu)
    prelu.apply_to_model(program.model)
    DeduplicateHashedInitializersPass()(program.model)  # a backbone may run on several crops
    ClearMetadataAndDocStringPass()(program.model)  # they contain local paths
    if texture_term:
        texture_model = _extract_texture_graph(program.model, texture_term.input_names)
        ir.save(texture_model, file.with_name(TEXTURE_GRAPH_FILE))
    program.save(file)
