"""Converts the matrix multiplications and dense convolutions of a float graph to int8."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from fastk.export.rounding import InputStatistics, QuantizedMatrix, quantize_matrix
from fastk.runtime.common.progress import create_progress_bar
from fastk.runtime.onnx_sessions import open_session

InputBatch = Mapping[str, np.ndarray]  # by the name of the graph's input
MIN_ROWS_PER_IMAGE = 4  # a layer on a pooled feature is cheap, and sensitive to rounding


class BatchReader(CalibrationDataReader):
    """Supplies calibration batches to ONNX Runtime's static quantisation."""

    def __init__(self, batches: Sequence[InputBatch]) -> None:
        self.batches = iter(batches)

    def get_next(self) -> InputBatch | None:
        return next(self.batches, None)


def _build_integer_matmul(
    node: NodeProto, matrix: QuantizedMatrix
) -> tuple[list[NodeProto], list[TensorProto]]:
    """Returns the nodes and initializers that replace `node`. Each token is scaled at run time.

    ONNX Runtime's dynamic quantisation has one scale for the whole batch, with which a face's
    score would depend on the other faces in its batch.
    """
    nodes: list[NodeProto] = []
    initializers = []

    def add_node(op_type: str, *inputs: Any, domain: str | None = None) -> str:
        """Returns the output's name. Each of `inputs` is a tensor's name, or a constant."""
        output_name = f"{node.output[0]}/{len(nodes)}"
        input_names = []
        for index, value in enumerate(inputs):
            if isinstance(value, str):
                input_names.append(value)
            else:
                input_names.append(f"{output_name}/{index}")
                initializers.append(numpy_helper.from_array(np.asarray(value), input_names[-1]))
        nodes.append(
            helper.make_node(op_type, input_names, [output_name], output_name, domain=domain)
        )
        return output_name

    centred = add_node("Sub", node.input[0], matrix.mean)
    scaled = add_node("Mul", centred, matrix.input_scale)
    max_magnitude = add_node("ReduceMax", add_node("Abs", scaled), np.array([-1]))
    token_scale = add_node("Max", max_magnitude, np.float32(1e-12))
    normalized = add_node("Div", scaled, token_scale)
    step, zero_point = np.float32(1 / 127), np.uint8(128)
    quantized = add_node("QuantizeLinear", normalized, step, zero_point)
    operands = quantized, matrix.weights, step, matrix.weight_scale, zero_point
    product = add_node("MatMulIntegerToFloat", *operands, domain="com.microsoft")
    add_node("Add", add_node("Mul", product, token_scale), matrix.bias)
    nodes[-1].output[0] = node.output[0]
    return nodes, initializers


def _is_dense_convolution(node: NodeProto) -> bool:
    """A depthwise convolution is cheap, and its channels' ranges differ too much for one scale."""
    group_counts = [attribute.i for attribute in node.attribute if attribute.name == "group"]
    return node.op_type == "Conv" and all(count == 1 for count in group_counts)


class Quantizer:
    """Calibrates the float graph in `file` on `batches`, and writes int8 versions of it.

    Attributes:
        layers: The names of the nodes that can be quantised, in graph order. The first layer,
            which reads pixels, is excluded.
    """

    def __init__(self, file: Path, batches: Sequence[InputBatch]) -> None:
        self.file = file
        self.batches = batches
        model = onnx.load(file)
        weights = {tensor.name: tensor for tensor in model.graph.initializer}
        _, *candidates = (
            node for node in model.graph.node if node.op_type in ("Conv", "MatMul", "Gemm")
        )
        matmuls = [
            node
            for node in candidates
            if node.op_type == "MatMul"
            and node.input[1] in weights
            and len(weights[node.input[1]].dims) == 2
        ]
        statistics = self._collect_statistics(model, sorted({node.input[0] for node in matmuls}))
        self.matrices: dict[str, QuantizedMatrix] = {}
        with create_progress_bar("Rounding", len(matmuls), "layer") as bar:
            for node in matmuls:
                input_name, weight_name = node.input
                if input_name in statistics:
                    matrix = numpy_helper.to_array(weights[weight_name])
                    self.matrices[node.name] = quantize_matrix(matrix, statistics[input_name])
                bar.update()
        self.layers = [
            node.name
            for node in candidates
            if node.name in self.matrices or _is_dense_convolution(node)
        ]

    def _collect_statistics(
        self, model: ModelProto, tensor_names: Sequence[str]
    ) -> dict[str, InputStatistics]:
        """Returns the statistics of each named tensor that has at least MIN_ROWS_PER_IMAGE."""
        statistics: dict[str, InputStatistics] = {}
        if not tensor_names:
            return statistics
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, tensor_names))
        session = open_session(model.SerializeToString())
        with create_progress_bar("Calibrating", len(self.batches), "batch") as bar:
            for batch in self.batches:
                tensors = session.run(tensor_names, batch)
                for name, values in zip(tensor_names, tensors, strict=True):
                    if values[..., 0].size >= MIN_ROWS_PER_IMAGE * len(batch["crops"]):
                        if name not in statistics:
                            statistics[name] = InputStatistics(values.shape[-1])
                        statistics[name].add_rows(values)
                bar.update()
        return statistics

    def write_graph(self, layers: Sequence[str], file: Path) -> None:
        """Writes the graph to `file`, with `layers`, a subset of `self.layers`, in int8."""
        convolutions = [name for name in layers if name not in self.matrices]
        if convolutions:
            quantize_static(
                self.file,
                file,
                BatchReader(self.batches),
                op_types_to_quantize=["Conv"],
                nodes_to_quantize=convolutions,
                per_channel=True,
                reduce_range=True,
                activation_type=QuantType.QUInt8,
            )
        model = onnx.load(file if convolutions else self.file)
        nodes = []
        initializers = list(model.graph.initializer)
        for node in model.graph.node:
            if node.name in layers and node.name in self.matrices:
                new_nodes, new_initializers = _build_integer_matmul(node, self.matrices[node.name])
                nodes += new_nodes
                initializers += new_initializers
            else:
                nodes.append(node)
        used_names = {name for node in nodes for name in node.input}
        initializers = [tensor for tensor in initializers if tensor.name in used_names]
        graph = helper.make_graph(
            nodes, "int8", model.graph.input, model.graph.output, initializers
        )
        versions = {opset.domain: opset.version for opset in model.opset_import}
        versions["com.microsoft"] = 1
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version), file)
