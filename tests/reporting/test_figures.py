from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib import rc_context
from matplotlib.text import Text
from PIL import Image
from scipy.spatial.distance import pdist
from sklearn.metrics import roc_auc_score

from fastk.reporting.charts import StyleCycle
from fastk.reporting.figures import KINDS, embedding, landscape, score_figures, similarity
from fastk.reporting.figures.face_maps import draw_map
from fastk.reporting.figures.inspector import RunInspector
from fastk.reporting.figures.layout import STYLE, FigureRequest
from fastk.reporting.figures.relevance import (
    _AttentionRecorder,
    compute_grad_cam,
    compute_relevance,
)
from fastk.reporting.page import curves
from fastk.reporting.runs import find_runs
from fastk.reporting.tables.table import build_tables
from fastk.structures import Batch
from support.fake_runs import write_run
from support.processes import start_python, wait_for_success
from support.training import CCPE_CONFIG, build_tiny_model, build_tiny_runner, read_csv

VIT, VITAF = "vit/ocim_leave_o", "vitaf/ocim_leave_o"
UNTRAINED_HEAD = {"train_cfg.stages.head.steps": 0}  # so that the blocks get large gradients


def train_inspected_run(captures, config=CCPE_CONFIG, overrides=None):
    build_tiny_runner(captures, run_directory := f"runs/{config}", overrides, config).train()
    return RunInspector(find_runs([run_directory])[0][0], {})


@pytest.mark.parametrize("config", [VIT, "clip_v/ocim_leave_o"])
def test_relevance_peaks_on_the_discriminative_patch(config):
    model = build_tiny_model(config=config)

    def add_red_patches(images, positions):
        red = torch.tensor([1.0, 0, 0])[:, None, None]
        for image, (row, column) in zip(images, positions, strict=False):
            image[:, 8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = red
        return images

    optimizer, labels = torch.optim.Adam(model.parameters(), 1e-3), torch.arange(16) // 8
    for _ in range(60):  # the attacks have a red patch, anywhere
        images = add_red_patches(torch.rand(16, 3, 32, 32), torch.randint(4, (8, 2)))
        optimizer.zero_grad()
        F.cross_entropy(model(Batch(images[None])).logits, labels).backward()
        optimizer.step()
    model.eval().requires_grad_(False)
    for position in [(0, 3), (2, 1), (3, 0), (1, 2)]:
        image = add_red_patches(torch.rand(1, 3, 32, 32), [position])
        expected_score = model(Batch(image[None])).scores.item()
        patches, score = compute_relevance(model, image[0])
        assert score == pytest.approx(expected_score, abs=1e-4)
        assert np.unravel_index(patches.argmax(), patches.shape) == position


def test_similarity_is_one_for_frozen_blocks_and_matches_scipy(captures):
    inspector = train_inspected_run(
        captures, "vit/last_four", {"protocol.validation": None} | UNTRAINED_HEAD
    )
    backbone, images = inspector.model.backbone, torch.rand(10, 3, 32, 32)
    assert similarity.compute_block_similarities(backbone, backbone, images) == pytest.approx(
        [1] * 12
    )
    actual = similarity.compare_with_pretrained(inspector, 12)
    assert actual[:8] == pytest.approx([1] * 8)
    assert max(actual[8:]) < 0.9999

    other = build_tiny_model(config="vit/last_four", seed=1).backbone
    actual = similarity.compute_block_similarities(backbone, other, images)
    with torch.no_grad():
        distances = [pdist(network(images, 0, 4).flatten(1)) for network in (backbone, other)]
    assert actual[2] == pytest.approx(np.corrcoef(distances)[0, 1], abs=1e-4)


def test_landscape_is_centred_on_saved_weights_and_restores_them(captures):
    inspector = train_inspected_run(captures, VIT)
    loader = inspector.create_loader(
        prepared := inspector.prepare_samples(inspector.select_samples(8, "train"))
    )
    labels = torch.tensor([int(sample.live) for sample in prepared.samples])
    before = inspector.model(Batch(inspector.stack_images(prepared)[None])).logits
    losses = landscape.compute_losses(loader, prepared, [-1, 0, 1])
    assert losses[1, 1] == pytest.approx(F.cross_entropy(before, labels).item(), abs=1e-5)
    assert len(np.unique(losses)) == 9
    assert torch.equal(
        before, inspector.model(Batch(inspector.stack_images(prepared)[None])).logits
    )
    weight = torch.randn(5, 3, 2, 2)
    direction = landscape.sample_direction(weight, torch.Generator())
    torch.testing.assert_close(*(tensor.flatten(1).norm(dim=1) for tensor in (direction, weight)))


def test_embedding_is_the_input_of_the_last_layer(captures):
    inspector = train_inspected_run(captures)
    loader = inspector.create_loader(
        inspector.prepare_samples(inspector.select_samples(10, "target"))
    )
    with torch.no_grad():
        logits = inspector.model.head.projector[-1](
            torch.tensor(embedding.extract_embeddings(loader))
        )
    np.testing.assert_allclose(logits[:, 1] - logits[:, 0], loader.compute_scores(), atol=1e-5)


def test_shots_chart_is_sorted_by_shot_count(fastk):
    for shots, gap in (("all", 9), (100, 4), (5, 1)):
        options = {"protocol.shots_from": "train", "protocol.shots": shots}
        write_run(f"runs/{gap % 4}{shots}", options=options, gap=gap)
    chart = curves.build_shots_chart(
        build_tables(find_runs(["runs"])[0])[0], "oracle", StyleCycle()
    )
    (line,) = chart.lines
    assert [chart.x.ticks[x] for x in line.x] == ["5", "100", "all"]
    assert line.y[0] < line.y[1] <= line.y[2] == 100
    assert fastk("visualize", "shots", "runs").code == 0
    assert "shots-2.png" in fastk("visualize", "shots", "runs").out


def test_every_kind_is_written_as_png_and_pdf(fastk, captures):
    for config in (CCPE_CONFIG, VITAF):
        train_inspected_run(
            captures, config, {"train_cfg.optimizer.lr": 1e-7, "name": f"$\\bad{config}$"}
        )
    sizes = "--samples", "8", "--steps", "3"
    for kind in KINDS.keys() - {"augment", "map", "shots", "umap"}:
        result = fastk("visualize", kind, "runs", *sizes, "--out", f"{kind}.png")
        assert result.out.split() == [f"{kind}.png", f"{kind}.pdf"], result.err
    # Compiling UMAP would take half a minute.
    command = ["-m", "fastk", "visualize", "umap", "runs/vitaf", "--out", "umap"]
    wait_for_success(start_python(*command, NUMBA_DISABLE_JIT="1"))
    for kind in KINDS.keys() - {"augment", "map", "shots"}:
        assert Path(f"{kind}.pdf").read_bytes().startswith(b"%PDF")
        pixels = np.array(Image.open(f"{kind}.png").convert("RGB"))
        assert np.ptp(pixels, axis=2).max() > 50  # not greyscale


def test_invalid_figure_request_names_the_cause(fastk, captures):
    train_inspected_run(captures, "ssdg/ocim_leave_o")
    assert "--size is column" in fastk("visualize", "roc", "runs", "--size", "wide").err
    assert "do not differ in protocol.shots" in fastk("visualize", "shots", "runs").err
    assert "--steps is from 3" in fastk("visualize", "landscape", "runs", "--steps", 1).err
    assert not Path("work_dirs").exists()


@pytest.mark.parametrize("config", ["ssdg/ocim_leave_o", "backbones/timm_mobilenetv3"])
def test_convolutional_network_uses_grad_cam(config):
    overrides = {"model.backbone.input_size": 96}
    model = build_tiny_model(overrides, config=config).eval().requires_grad_(False)
    image = torch.rand(3, 96, 96)
    heatmap, score = compute_relevance(model, image, threshold=-99)
    assert heatmap.shape == (3, 3)
    assert score == pytest.approx(model(image[None]).diff().item(), abs=1e-5)
    if config.startswith("ssdg"):
        maps = model.backbone(image[None], stop=5).requires_grad_()
        model(Batch(maps[None], depth=5)).scores.backward()
        expected = sum(g.mean() * a for g, a in zip(maps.grad[0], maps[0].detach(), strict=True))
        np.testing.assert_allclose(
            heatmap - compute_grad_cam(model, image, threshold=99)[0], expected, atol=1e-7
        )
        assert expected.abs().max() > 1e-5


def make_seed_tables(*methods, **options):
    for method, seed in product(methods, range(3)):
        write_run(f"runs/{method}{seed}", f"{method}/ocim_leave_o", seed=seed, **options)
    return build_tables(find_runs(["runs"])[0])


def test_roc_line_area_equals_mean_auc():
    (table,), areas = make_seed_tables("ccpe", gap=1.5), []
    for file in Path("runs").glob("*/scores/target.csv"):
        rows = read_csv(file.read_text())
        areas.append(
            roc_auc_score([r["label"] == "live" for r in rows], [float(r["score"]) for r in rows])
        )
    roc, det = curves.build_roc_and_det(table, "oulu", StyleCycle())
    (line,) = roc.lines
    assert np.trapezoid(line.y, line.x) / 1e4 == pytest.approx(np.mean(areas), abs=1e-6)
    assert line.label == f"ccpe (AUC {100 * np.mean(areas):.1f})"
    assert np.diff([line.band[0], line.y, line.band[1]], axis=0).min() > -1e-9
    assert np.ptp(line.band, axis=0).max() > 1
    assert det.x.normalize_values(0) < 0 < det.x.normalize_values(0.1)


@pytest.mark.parametrize("kind", ["roc", "det", "learning", "scores"])
def test_figure_fits_a_column_with_legible_text_and_distinct_styles(kind):
    with rc_context(STYLE):
        figure = getattr(score_figures, f"draw_{kind}")(
            FigureRequest(make_seed_tables("ccpe", "ssdg", "coop"))
        )
        figure.draw_without_rendering()
    assert figure.get_figwidth() == 3.25
    assert min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text()) >= 8
    box = figure.get_tightbbox()
    assert -0.01 <= box.x0 < box.x1 <= 3.26
    lines = figure.legends[0].get_lines()
    assert len({(line.get_color(), str(line._dash_pattern)) for line in lines}) == len(lines)
    assert len(figure.axes) == dict(learning=2, scores=3).get(kind, 1)


def test_map_figure_shows_the_heads_map_of_each_face(fastk, captures):
    inspector = train_inspected_run(captures, "deep_pixbis/ocim_leave_o")
    figure = draw_map(FigureRequest(build_tables(find_runs(["runs"])[0]), sample_count=5))
    assert len(figure.axes) == 10
    for input_axes, map_axes in zip(figure.axes[:5], figure.axes[5:], strict=True):
        image = torch.tensor(input_axes.images[0].get_array()).movedim(-1, 0) / 255
        features = inspector.model(Batch(image[None, None]))
        expected = features.made["pixel_map"][0, 0].detach().numpy()
        np.testing.assert_allclose(map_axes.images[1].get_array(), expected, atol=1e-5)
        assert map_axes.images[1].get_clim() == (0, 1)
        assert map_axes.get_xlabel().startswith("live") == (
            features.scores.item() >= inspector.saved.threshold
        )
    train_inspected_run(captures, VIT)
    result = fastk("visualize", "map", f"runs/{VIT}")
    assert result.code == 2
    assert "got MLPHead" in result.err


def test_recorded_attention_applies_a_bias_and_a_mask():
    q, k, v, bias = torch.randn(4, 1, 2, 5, 5, generator=torch.Generator().manual_seed(0))
    for mask in (bias, torch.ones(5, 5).tril().bool()):
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        with _AttentionRecorder(block_count=1):
            actual = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        torch.testing.assert_close(actual, expected)
