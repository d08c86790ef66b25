"""Stores the weight matrices of a graph that are already rounded to 4 bits as 4-bit codes."""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from fastk.models.backbones.weight_rounding import (
    GROUP_SIZE,
    MIN_CODE,
    decode_matrix,
    encode_matrix,
)

DOMAIN = "com.microsoft"


def _is_rounded(matrix: torch.Tensor) -> bool:
    return bool(matrix.any()) and torch.equal(decode_matrix(*encode_matrix(matrix)), matrix)


def _pack_matmul(
    node: NodeProto, weights: TensorProto
) -> tuple[list[NodeProto], list[TensorProto]] | None:
    """Returns the nodes and initializers that replace `node`, or None if that would lose data."""
    if weights.external_data or len(weights.dims) != 2 or weights.dims[0] % GROUP_SIZE:
        return None
    matrix = torch.tensor(numpy_helper.to_array(weights)).T  # [outputs, inputs]
    if not (_is_rounded(matrix[:1]) and _is_rounded(matrix)):  # one row rejects most, cheaply
        return None
    codes, scales = encode_matrix(matrix)
    nibbles = (codes.numpy() - MIN_CODE).astype(np.uint8)
    packed = numpy_helper.from_array(
        nibbles[..., 0::2] | nibbles[..., 1::2] << 4, f"{node.name}/codes"
    )
    half_scales = numpy_helper.from_array(scales.flatten().numpy(), f"{node.name}/half_scales")
    cast = helper.make_node(
        "Cast", [half_scales.name], [f"{node.name}/scales"], to=TensorProto.FLOAT
    )
    matmul = helper.make_node(
        "MatMulNBits",
        [node.input[0], packed.name, cast.output[0]],
        node.output,
        node.name,
        domain=DOMAIN,
        N=matrix.shape[0],
        K=matrix.shape[1],
        bits=4,
        block_size=GROUP_SIZE,
    )
    return [cast, matmul], [packed, half_scales]


def _fold_constant(node: NodeProto, initializers: dict[str, TensorProto]) -> bool:
    """Adds the outputs of `node` to `initializers`, if its inputs are there.

    The exporter does not fold a Split, which separates an attention's query from its key and value.
    """
    if not all(
        name in initializers and not initializers[name].external_data for name in node.input
    ):
        return False
    inputs = {name: numpy_helper.to_array(initializers[name]) for name in node.input}
    for name, values in zip(node.output, ReferenceEvaluator(node).run(None, inputs), strict=True):
        initializers[name] = numpy_helper.from_array(np.asarray(values), name)
    return True


def pack_rounded_weights(file: Path) -> None:
    """Rewrites the graph in `file`. No weight changes its value."""
    model = onnx.load(file, load_external_data=False)
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type in ("Split", "Transpose") and _fold_constant(node, initializers):
            continue
        is_linear = node.op_type == "MatMul" and node.input[1] in initializers
        if is_linear and (replacement := _pack_matmul(node, initializers[node.input[1]])):
            nodes += replacement[0]
            initializers |= {tensor.name: tensor for tensor in replacement[1]}
        else:
            nodes.append(node)
    if not any(node.domain == DOMAIN for node in nodes):
        return
    used_names = {name for node in nodes for name in node.input}
    used = [tensor for name, tensor in initializers.items() if name in used_names]
    packed_graph = helper.make_graph(nodes, graph.name, graph.input, graph.output, used)
    opsets = [*model.opset_import, helper.make_opsetid(DOMAIN, 1)]
    onnx.save(
        helper.make_model(packed_graph, opset_imports=opsets, ir_version=model.ir_version), file
    )
