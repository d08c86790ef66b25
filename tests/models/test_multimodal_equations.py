"""Compares the components of Flex-Modal, CMFL and MMDG with their equations, written naively."""

import math
from itertools import product
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastk.config.loading import load_config
from fastk.engine.steps.regrad import rebalance_gradients
from fastk.errors import UserError
from fastk.models.adapters.uncertainty import compute_certainty
from fastk.models.fas_model import FASModel
from fastk.models.losses import CrossModalFocalLoss, PrototypeLoss
from fastk.registry import BACKBONES
from fastk.structures import MODALITIES, Batch
from support.backbone_families import write_families
from support.training import build_tiny_model, get_tiny_overrides

METHOD_NAMES = ("flex_modal", "cmfl", "mmdg")
# By sample: RGB, depth, infrared.
PRESENT = torch.tensor([[1, 1, 1], [1, 0, 1], [1, 1, 0], [1, 0, 0], [1, 1, 1], [1, 1, 1]]).bool()
LABELS = torch.tensor([1, 0, 1, 0, 0, 0])
DOMAINS = torch.tensor([0, 0, 1, 1, 1, 0])


def build_model(method, overrides=None):
    """Returns a tiny model in eval mode, whose zero-initialised parameters are random."""
    model = build_tiny_model(overrides, config=f"{method}/demo").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.3)
    return model


def build_batch(model, present=PRESENT):
    shape = (model.backbone.input_size,) * 2
    return Batch(
        torch.rand(1, len(present), 3, *shape),
        planes={name: torch.rand(1, len(present), 1, *shape) for name in MODALITIES[1:]},
        present=dict(zip(MODALITIES[1:], present.T[1:], strict=True)),
        labels=LABELS,
        domains=DOMAINS,
    )


def build_features(modalities=MODALITIES, **made):
    return SimpleNamespace(made=made, present=dict(zip(modalities, PRESENT.T, strict=False)))


def apply_quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_score_is_deterministic_and_independent_of_batch(method):
    model = build_model(method)
    batch = build_batch(model)
    scores = model(batch).scores
    assert len({*scores.tolist()}) == len(PRESENT)
    assert torch.equal(model(batch).scores, scores)
    single_scores = [model(batch.select(slice(i, i + 1))).scores for i in range(len(PRESENT))]
    assert_close(torch.cat(single_scores), scores, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_absent_stream_does_not_affect_score(method):
    """The stream's weights change, because FASModel would replace its pixels with zeros."""
    overrides = {"model.backbone.embeddings": True} if method == "flex_modal" else {}
    model = build_model(method, overrides)
    batch = build_batch(model)
    before = model(batch).scores
    with torch.no_grad():
        for name, parameter in model.backbone.named_parameters():
            if "depth" in name.split("."):
                parameter.normal_()
    assert torch.equal(model(batch).scores != before, PRESENT[:, 1])


def test_shared_streams_match_timm_with_separate_class_tokens_and_positions():
    model = build_model("mmdg", {"model.adapters.uncertainty": None})
    architecture = get_tiny_overrides("mmdg/demo")["model.backbone.source.architecture"]
    vit = timm.create_model("vit_base_patch16_224", img_size=32, num_classes=0, **architecture)
    backbone = model.backbone
    vit.load_state_dict(backbone.stem.vit.state_dict(), strict=False)
    vit.blocks, vit.norm = torch.nn.Sequential(*backbone.blocks), backbone.pool.norm
    batch = build_batch(model)
    features = model(batch).made["modality_features"]
    positions = vit.pos_embed.detach().clone()
    for index, name in enumerate(MODALITIES):
        vit.pos_embed.data = positions + backbone.embeddings[name]
        expected = vit(2 * batch.inputs[name][0].expand(-1, 3, -1, -1) - 1)
        assert_close(features[:, index], expected * PRESENT[:, index, None], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fusion", ["cross_attention", "concatenation", "squeeze_excitation"])
def test_map_fusion_matches_equation(fusion):
    model = build_model("flex_modal", {"model.head.fusion": fusion})
    head, features = model.head, model(build_batch(model))
    for row, tokens in enumerate(features.made["modality_tokens"]):
        maps = [stream.T for stream in tokens]  # [channels, patches]
        if fusion == "cross_attention":
            fused = maps[0]
            for index in (1, 2):
                if PRESENT[row, index]:
                    fused = fused + torch.softmax(maps[index] @ maps[0].T, dim=1) @ maps[0]
        else:
            if fusion == "squeeze_excitation":
                for index, gate in enumerate(head.gates):
                    hidden = F.relu(gate.fc1(maps[index].mean(dim=1)[:, None, None]))
                    maps[index] = maps[index] * torch.sigmoid(gate.fc2(hidden))[:, 0]
            fused = torch.cat(maps)
        _, conv, norm, _ = head.convolve
        pooled = F.relu(norm(conv(fused.reshape(1, -1, 4, 4)))).mean(dim=(2, 3))
        assert_close(features.logits[row], head.classifier(pooled)[0], atol=1e-4, rtol=1e-4)


def test_modality_heads_use_joint_head_only_for_complete_samples():
    model = build_model("cmfl")
    batch = build_batch(model)
    scores = model(batch).scores
    for row, present in enumerate(PRESENT):
        pooled = {
            name: stream(batch.inputs[name][0, [row]].expand(-1, 3, -1, -1))[0].sigmoid()
            for (name, stream), is_present in zip(
                model.backbone.streams.items(), present, strict=True
            )
            if is_present
        }
        if present.all():
            expected = model.head.joint(torch.cat([*pooled.values()]))
        else:
            expected = sum(model.head.classifiers[name](x) for name, x in pooled.items())
            expected = expected / len(pooled)
        assert_close(scores[row], expected[0])


@pytest.mark.parametrize("modality_count", [2, 3])
def test_cross_modal_focal_loss_and_gradient_match_equation(modality_count):
    modalities = MODALITIES[:modality_count]
    scores = (2 * torch.randn(len(PRESENT), modality_count)).requires_grad_()
    expected = 0
    for row, label in enumerate(LABELS):
        live = scores[row, PRESENT[row, :modality_count]].sigmoid()
        probabilities = [*(live if label else 1 - live)]
        for index, p in enumerate(probabilities):
            others = probabilities[:index] + probabilities[index + 1 :]
            q = sum(others) / len(others) if others else 0
            w = q * 2 * p * q / (p + q)
            expected -= 0.5 * (1 - w) ** 3 * p.log() / len(probabilities) / len(LABELS)
    features = build_features(modalities, modality_scores=scores)
    actual = CrossModalFocalLoss(modalities)(features, Batch(None, labels=LABELS))
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, scores), torch.autograd.grad(expected, scores))


@pytest.mark.parametrize(("score", "gamma"), [*product([-200.0, 200.0], [0.5, 3])])
def test_cross_modal_focal_gradient_is_finite_at_saturation(score, gamma):
    scores = torch.full(PRESENT.shape, score, requires_grad=True)
    loss = CrossModalFocalLoss(MODALITIES, gamma)
    loss(build_features(modality_scores=scores), Batch(None, labels=LABELS)).backward()
    assert scores.grad.isfinite().all()


def test_certainty_is_limit_of_monte_carlo_dropout():
    torch.manual_seed(0)
    tokens = torch.randn(5, 16, requires_grad=True)
    deviation = F.dropout(tokens.expand(20_000, -1, -1), 0.3).std(dim=0)
    certainty = compute_certainty(tokens, 0.3, 2.25)
    assert_close(certainty, torch.exp(-2.25 * deviation).mean(dim=1), atol=2e-3, rtol=0)
    assert not certainty.requires_grad


def compute_cross_adapter_output(adapter, tokens, other_tokens, other_certainty):
    """One sample's residual [17, W], with a loop over the heads and over the kernel."""
    x = apply_quick_gelu(adapter.down(tokens))
    queries = adapter.query(apply_quick_gelu(adapter.other_down(other_tokens)))
    heads = [
        torch.softmax(other_certainty[:, None] * torch.outer(query, key), dim=1) @ value
        for query, key, value in zip(queries.T, adapter.key(x).T, adapter.value(x).T, strict=True)
    ]
    x = adapter.norm(x + adapter.output(torch.stack(heads, dim=1)))
    (kernel,) = adapter.conv.parameters()
    rows = []
    for grid in (x[:1].reshape(1, 1, -1), x[1:].reshape(4, 4, -1)):
        padded = F.pad(grid, (0, 0, 1, 1, 1, 1))
        for i, j in product(range(len(grid)), repeat=2):
            terms = (
                kernel[:, :, u, v] @ (padded[i + u, j + v] - 0.5 * grid[i, j])
                for u, v in product(range(3), repeat=2)
            )
            rows.append(sum(terms))
    return adapter.up(apply_quick_gelu(torch.stack(rows)))


def test_uncertainty_adapter_matches_equation():
    model = build_model("mmdg")
    recorded = {}
    block = model.backbone.blocks[-1]
    block.attn.module.register_forward_hook(lambda _, __, y: recorded.update(attention=y))
    block.mlp.module.register_forward_hook(lambda _, x, y: recorded.update(input=x[0], mlp=y))
    block.mlp.register_forward_hook(lambda _, __, y: recorded.update(output=y))
    features = model(build_batch(model))
    attention, tokens, mlp, output = (
        recorded[key].unflatten(0, PRESENT.shape) for key in ("attention", "input", "mlp", "output")
    )
    certainty = torch.exp(-2.25 * math.sqrt(0.3 / 0.7) * attention.abs()).mean(dim=-1)
    certainty = certainty * PRESENT[..., None]
    assert_close(features.made["certainty"], certainty[..., 0])
    streams = model.adapters["uncertainty"].sites[-1].streams
    expected = mlp.detach().clone()
    for row, (index, other) in product(range(3), [(0, 1), (0, 2), (1, 0), (2, 0)]):
        adapter = streams[MODALITIES[index]][MODALITIES[other]]
        expected[row, index] += compute_cross_adapter_output(
            adapter, tokens[row, index], tokens[row, other], certainty[row, other]
        )
    assert_close(output[:3], expected[:3], atol=1e-4, rtol=1e-4)


def test_uncertainty_adapter_starts_as_identity():
    model = build_tiny_model(config="mmdg/demo").eval()
    batch = build_batch(model)
    inputs = {name: tensor[0] for name, tensor in batch.inputs.items()}
    features = model(batch)
    with model.backbone.bypass_adapters():
        expected, _ = model.backbone.forward_modalities(inputs, features.present)
    assert torch.equal(features.image, expected)


def test_prototype_loss_and_update_match_equation():
    torch.manual_seed(0)
    loss = PrototypeLoss(3 * 5, MODALITIES, num_domains=3)  # no sample is of domain 2
    batch = Batch(None, labels=LABELS, domains=DOMAINS)
    first, second, x = torch.randn(3, len(PRESENT), 3, 5)
    assert sum(loss(build_features(modality_features=x), batch).values()) == 0
    for epoch_features in (first, second):
        features = build_features(modality_features=epoch_features)
        loss.update_prototypes(*loss.sum_features(features, batch))
    terms = loss(build_features(modality_features=x), batch)
    classes = [LABELS == 1, *((LABELS == 0) & (domain == DOMAINS) for domain in (0, 1))]
    for index, name in enumerate(MODALITIES):
        members = [in_class & PRESENT[:, index] for in_class in classes]
        means = [(0.2 * first + 0.8 * second)[rows, index].mean(dim=0) for rows in members]
        values = []
        for class_index, rows in enumerate(members):
            for feature in x[rows, index]:
                weights = [math.exp(-math.dist(feature, mean)) for mean in means]
                values.append(-math.log(weights[class_index] / sum(weights)))
        assert terms[name].item() == pytest.approx(0.3 * sum(values) / len(values), rel=1e-4)


def test_rebalanced_gradients_match_worked_example():
    gradients = torch.tensor([[[1.0, 0]], [[2, 3]], [[-1, 4]]])
    certainty = torch.tensor([0.5, 0.1, 0.2])
    # Modality 1 agrees, and gives (2, 0). Modality 2 conflicts, and gives (0, 4).
    slower = rebalance_gradients(gradients, 0, certainty, torch.tensor([2.0, 1, 3]))
    assert_close(slower, torch.tensor([[1 + 0.1 * 2, 0.2 * 4]]))
    # The others' sum is (1, 7), and the component of (1, 0) along it is (1, 7) / 50.
    fastest = rebalance_gradients(gradients, 0, certainty, torch.tensor([0.0, 1, 3]))
    assert_close(fastest, torch.tensor([[1.0, 7]]) * (1 + 0.5 / 50))
    assert not rebalance_gradients(0 * gradients, 0, certainty, certainty).any()


@pytest.mark.parametrize(
    ("method", "key", "value", "message"),
    [
        ("mmdg", "modalities", ["rgb"], "at least two"),
        ("mmdg", "adapters.uncertainty.heads", 3, "multiple of heads=3"),
        ("mmdg", "adapters.uncertainty.blocks", [], "at least one block"),
        ("mmdg", "adapters.uncertainty.certainty_dropout", 1, "certainty_dropout=1"),
        ("mmdg", "losses.prototype.momentum", 1, "momentum=1"),
        ("mmdg", "adapters.more", dict(type="StatisticalAdapter"), "3 streams"),
        ("cmfl", "adapters.more", dict(type="UncertaintyAdapter"), "type=SharedStreams"),
        ("cmfl", "head", dict(type="MapFusionHead"), "needs a ViT"),
        ("cmfl", "losses.focal.gamma", -1, "gamma=-1"),
        ("flex_modal", "head.fusion", "sum", "fusion='sum'"),
    ],
)
def test_invalid_option_raises(method, key, value, message):
    with pytest.raises(UserError, match=message):
        build_model(method, {f"model.{key}": value})


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return write_families(tmp_path_factory.mktemp("families"))


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_method_trains_on_each_backbone_family_or_is_refused(families, method):
    for family, source in families.items():
        config = load_config(f"{method}/demo").to_dict()["model"]
        config["backbone"] |= {"source": source, "input_size": None}
        if method != "cmfl" and not BACKBONES.build(source).token_width:
            with pytest.raises(UserError, match="needs a ViT"):
                FASModel(**config)
            continue
        model = FASModel(**config).train()
        batch = build_batch(model)
        sum(model.loss(model(batch), batch).values()).backward()
        for component in (model.backbone, *model.adapters.values()):
            gradients = [p.grad for p in component.parameters() if p.grad is not None]
            assert 0 < torch.nn.utils.get_total_norm(gradients) < torch.inf, family
