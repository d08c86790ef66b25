"""Formats `Complexity` records as plain-text or Markdown tables."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from fastk.profiling.complexity import Complexity, Cost

LATENCY_HEADERS = {
    "step_ms": "Step (ms)",
    "image_ms": "Image (ms)",
    "batched_image_ms": "Batched (ms)",
}


def _get_cost_cells(cost: Cost) -> dict[str, Any]:
    return {
        "Parameters (M)": cost.params / 1e6,
        "Trainable (M)": cost.trainable_params / 1e6,
        "GFLOPs": cost.gflops,
        "Without attention": cost.gflops_without_attention,
    }


def _format_captioner_gflops(row: Complexity) -> str:
    if not row.captioner:
        return ""
    gflops = row.captioner.gflops
    if not gflops:
        return "unknown"
    rounded = float(f"{gflops:.2g}")  # two significant digits
    return f"about {rounded:,.0f}"


def _format_notes(rows: Sequence[Complexity]) -> list[str]:
    uncounted = sorted({name for row in rows for name in row.uncounted})
    notes = [
        "GFLOPs are 2 x the MACs of matrix multiplications and convolutions for one image at "
        "inference. Every prompt counts, at full length, although a constant one is encoded once.",
        f"Not counted: {', '.join(uncounted)}.",
    ]
    for captioner in dict.fromkeys(row.captioner for row in rows if row.captioner):
        size = f" ({captioner.params / 1e6:,.0f}M parameters)" if captioner.params else ""
        notes.append(f"The captioner, {captioner.model}{size}, also runs on every test image.")
    if rows[0].device:
        notes.append(
            f"Timed on {rows[0].device} with random weights: a training step at the config's "
            "batch size; one image alone; an image in a batch. No captioner is timed."
        )
    return notes


def format_complexity_tables(rows: Sequence[Complexity], by_module: bool, markdown: bool) -> str:
    """Formats a summary table, followed by notes.

    Args:
        rows: One record per config.
        by_module: Whether to add a table of each config's modules.
        markdown: Whether to write Markdown instead of plain text.
    """
    has_captioner = any(row.captioner for row in rows)
    summary = []
    for row in rows:
        cells = {"Config": row.config, **_get_cost_cells(row)}
        if has_captioner:
            cells["Captioner GFLOPs"] = _format_captioner_gflops(row)
        cells |= {LATENCY_HEADERS[key]: value for key, value in row.latency.items()}
        summary.append(cells)
    tables = [summary]
    if by_module:
        for row in rows:
            costs = row.modules.items()
            tables.append([{row.config: name, **_get_cost_cells(cost)} for name, cost in costs])
    table_format = "github" if markdown else "simple"
    sections = [tabulate(table, "keys", table_format, floatfmt=".2f") for table in tables]
    note_separator = "\n\n" if markdown else "\n"
    sections.append(note_separator.join(_format_notes(rows)))
    return "\n\n".join(sections)
