"""Compares adapters, prompts, heads and losses with naive implementations of their equations."""

import math
from itertools import product

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastk.models.adapters.fwt import RandomAffine
from fastk.models.heads import MLPHead
from fastk.models.losses import (
    AsymmetricTripletLoss,
    SimCLRLoss,
    SingleSideAdversarialLoss,
    ViewConsistencyLoss,
)
from fastk.structures import Batch, Features
from support.training import build_tiny_batch, build_tiny_model, draw_image

VITAF = "vitaf/ocim_leave_o"
LABELS, DOMAINS = torch.tensor([0, 1] * 6), torch.tensor([0, 0, 1, 1, 2, 2] * 2)


def build_labelled_batch(step=0):
    return Batch(torch.empty(0), labels=LABELS, domains=DOMAINS, step=torch.tensor(step))


def test_vitaf_initially_matches_plain_vit_unless_released():
    plain = build_tiny_model(config="vit/ocim_leave_o").eval().backbone
    images = torch.rand(4, 3, 32, 32)
    errors = [
        (build_tiny_model(config=config).eval().backbone(images) - plain(images)).norm()
        for config in (VITAF, "vitaf/released")
    ]
    assert errors[0] < 1e-3 * plain(images).norm() < 0.01 * errors[1]


@pytest.mark.parametrize("config", [VITAF, "mixed/ccpe_adapters"])
@pytest.mark.parametrize(("summed", "with_skip"), [(False, False), (True, True)])
def test_ensemble_adapter_output_and_cosine_loss(config, summed, with_skip):
    adapter = dict(type="EnsembleAdapter", count=3, blocks=[1], init_std=0.2, cosine_weight=0.5)
    adapter |= dict(summed=summed, cosine_with_skip=with_skip)
    model = build_tiny_model({"model.adapters.ensemble": adapter}, config=config).train()
    model.set_trainable(["adapters.ensemble"])
    ensemble = model.adapters["ensemble"]
    block = model.backbone.blocks[1]
    cosines = []

    def apply_adapters(h, site):
        outputs = [h + up(F.gelu(down(h))) for down, _, up in site.bottlenecks]
        a, b, c = (output if with_skip else output - h for output in outputs)
        pairs = [F.cosine_similarity(*pair, dim=-1) for pair in ((a, b), (a, c), (b, c))]
        cosines.append(torch.stack(pairs).square().mean())
        return sum(outputs) / (1 if summed else 3)

    x = start = torch.randn(2, 17, 48)
    norms = [m for m in block.children() if isinstance(m, torch.nn.LayerNorm)]
    x = x + apply_adapters(block.attn(norms[0](x)), ensemble.sites[0])
    x = x + apply_adapters(block.mlp(norms[1](x)), ensemble.sites[1])
    assert_close(model.backbone(start, 2, 3), x, atol=1e-4, rtol=1e-4)
    assert_close(ensemble.loss(), 0.5 * sum(cosines), rtol=2e-3, atol=0)
    assert ensemble.loss() is None


def test_cosine_loss_decorrelates_adapters():
    random = np.random.default_rng(0)
    images = np.stack([draw_image(live, random) for live in LABELS.tolist()])
    batch = Batch(torch.tensor(images).permute(0, 3, 1, 2)[None] / 255, labels=LABELS)

    def train_adapters(weight):
        model = build_tiny_model({"model.adapters.ensemble.cosine_weight": weight}, config=VITAF)
        entropies = []
        for stage, steps in (("head", 5), ("adapters", 100)):
            model.set_trainable([stage])
            optimizer = torch.optim.Adam(model.parameters(), 1e-3)
            for _ in range(steps):
                terms = model.loss(model(batch), batch)
                optimizer.zero_grad()
                sum(terms.values()).backward()
                optimizer.step()
                entropies.append(terms["classification"].item())
        cosines = []
        for site in model.adapters["ensemble"].sites:
            site.register_forward_pre_hook(
                lambda site, h: cosines.append(
                    F.cosine_similarity(*(adapter(h[0]) for adapter in site.bottlenecks), dim=-1)
                )
            )
        model.eval()(batch)
        return torch.stack(cosines).square().mean(), entropies[5:]

    cosine_with_loss, entropies = train_adapters(0.1)
    cosine_without_loss, _ = train_adapters(0.0)
    assert cosine_with_loss < 0.2 * cosine_without_loss
    assert np.mean(entropies[-10:]) < 0.9 * np.mean(entropies[:10])


def test_fwt_samples_per_channel_noise_in_training():
    torch.manual_seed(0)
    layer = RandomAffine(20_000, gamma=0.3, beta=0.5)
    x = torch.tensor([0.0, 1.0, 1.0])[:, None, None].expand(3, 2, 20_000)
    y = layer(x)
    assert y[0].std().item() == pytest.approx(0.5, abs=0.01)
    assert (y[1] - y[0] - 1).std().item() == pytest.approx(0.3, abs=0.01)
    assert torch.equal(y[1, 0], y[2, 1])
    assert layer.eval()(x) is x


def test_fwt_is_disabled_while_frozen():
    model = build_tiny_model(config=VITAF)
    images = torch.rand(2, 3, 32, 32)
    for trainable, is_deterministic in (["head"], True), (["adapters"], False):
        model.set_trainable(trainable)
        assert torch.equal(model.backbone(images), model.backbone(images)) == is_deterministic
    features = Features(torch.rand(1, 2, 48))  # a frozen head keeps dropout, as released
    assert not torch.equal(model.head(features), model.head(features))
    assert torch.equal(model.eval().head(features), model.head(features))


def test_mixstyle_changes_only_channel_statistics():
    model = build_tiny_model({"model.adapters.mixstyle.probability": 1}, config="ssdg/mixstyle")
    mixstyle = model.adapters["mixstyle"]
    maps = torch.randn(64, 3, 8, 8) * torch.rand(64, 3, 1, 1).add(0.5) + torch.randn(64, 3, 1, 1)
    mixed = mixstyle(maps)
    assert_close(F.instance_norm(mixed), F.instance_norm(maps), atol=1e-3, rtol=0)
    before = maps.mean(dim=(2, 3))
    after = mixed.mean(dim=(2, 3))
    directions = F.cosine_similarity((after - before)[:, None], before - before[:, None], dim=-1)
    moved = (after - before).norm(dim=1) > 0.01
    assert moved.sum() > 20
    assert (directions.amax(dim=1)[moved] > 0.999).all()
    assert mixstyle.eval()(maps) is maps


@pytest.mark.parametrize("map_size", [8, 16])
def test_dropblock_drop_rate_and_mean(map_size):
    dropblock = build_tiny_model(config="ssdg/dropblock").adapters["dropblock"]
    dropped = dropblock(torch.ones(60, 128, map_size, map_size))
    assert 0.05 < (dropped == 0).float().mean() < 0.11
    assert dropped.mean().item() == pytest.approx(1, abs=1e-3)


def test_batched_cocoop_matches_per_image_loop():
    model = build_tiny_model(config="cocoop/ocim_leave_o").eval()
    prompt = model.prompts["classes"]
    encoder = model.text_encoder
    tokens = open_clip.tokenize(["a photo of a fake.", "a photo of a live."])
    assert_close(prompt.context, encoder.token_embedding(tokens[0, 1:5]))
    calls = []
    encoder.register_forward_hook(lambda *_: calls.append(1))
    features = model(build_tiny_batch(model))
    expected = []
    for image in F.normalize(features.image, dim=-1):
        x = encoder.token_embedding(tokens)
        x[:, 1:5] = prompt.context + prompt.meta_net(image)
        x = x + encoder.positional_embedding
        for block in encoder.blocks:
            x = block(x, attn_mask=encoder.causal_mask)
        text = encoder.norm(x)[range(2), tokens.argmax(dim=-1)] @ encoder.projection
        expected.append(F.normalize(text, dim=-1) @ image / 0.07)
    assert_close(features.logits, torch.stack(expected), atol=1e-4, rtol=1e-4)
    assert len(calls) == 1


def test_coop_context_precedes_class_name():
    prompt = build_tiny_model(config="coop/ocim_leave_o").prompts["classes"]
    assert prompt.context.shape == (16, 32)
    assert prompt.context.std().item() == pytest.approx(0.02, abs=0.003)
    assert torch.equal(prompt.tokens[:, 0, 17:], open_clip.tokenize(["fake.", "live."])[:, 1:4])


def test_mlp_head_matches_equation():
    head = MLPHead(6, hidden=5).eval()
    image = torch.randn(3, 6)
    head.classifier.weight.data *= torch.rand(5) + 0.5
    features = Features(image[None])
    f = F.relu(image @ head.embed[0].weight.T + 0.1)
    f = torch.stack([row / math.sqrt(2) / row.dot(row) ** 0.25 for row in f])
    weight = head.classifier.weight / head.classifier.weight.square().sum(dim=0).sqrt()
    assert_close(head(features), f @ weight.T)
    assert_close(features.made["embedding"], f)


def test_simclr_loss_matches_equation():
    loss = SimCLRLoss(6, hidden=8, output=4)
    views = torch.randn(3, 5, 6)
    z = [*loss.projector(views[1]), *loss.projector(views[2])]
    similarities = [[(F.cosine_similarity(a, b, dim=0) / 0.1).exp() for b in z] for a in z]
    terms = [
        similarities[i][(i + 5) % 10] / sum(similarities[i][:i] + similarities[i][i + 1 :])
        for i in range(10)
    ]
    assert_close(loss(Features(views), build_labelled_batch()), -torch.stack(terms).log().mean())


def test_view_consistency_uses_disjoint_sentence_halves():
    torch.manual_seed(0)
    sentences, views = torch.randn(2, 2, 6), torch.randn(3, 1, 6)
    features = Features(views, text={"classes": sentences})
    batch = Batch(torch.empty(0), labels=torch.tensor([1]))
    cosines = F.cosine_similarity(views[1:], sentences[1], dim=-1)  # [view, sentence]
    expected = [(cosines[0, i] - cosines[1, 1 - i]).item() ** 2 for i in range(2)]
    actual_values = {ViewConsistencyLoss()(features, batch).item() for _ in range(20)}
    assert sorted(actual_values) == pytest.approx(sorted(expected), abs=1e-6)


def test_triplet_loss_matches_equation():
    f = torch.randn(12, 4, requires_grad=True)
    classes = ["live" if live else d for live, d in zip(LABELS, DOMAINS.tolist(), strict=True)]
    terms = [
        (f[a] - f[p]).norm() - (f[a] - f[n]).norm() + 0.1
        for a, p, n in product(range(12), repeat=3)
        if a != p and classes[a] == classes[p] != classes[n]
    ]
    expected = torch.stack([term for term in terms if term > 0]).mean()
    actual = AsymmetricTripletLoss()(
        Features(f[None], made={"embedding": f}), build_labelled_batch()
    )
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value, f) for value in (actual, expected)))


@pytest.mark.parametrize("step", [0, 400, 4000])
def test_adversarial_loss_uses_live_faces_and_reverses_gradient(step):
    loss = SingleSideAdversarialLoss(MLPHead(3, hidden=4)).eval()
    f = torch.randn(12, 4, requires_grad=True)
    live = LABELS == 1
    actual = loss(Features(f[None], made={"embedding": f}), build_labelled_batch(step))
    expected = 0.5 * F.cross_entropy(loss.discriminator(f[live])[:, :3], DOMAINS[live])
    assert_close(actual, expected)
    inputs = [f, loss.discriminator[0].weight]
    embedding_grad, weight_grad = torch.autograd.grad(actual, inputs)
    unreversed_grad, expected_weight_grad = torch.autograd.grad(expected, inputs)
    assert_close(embedding_grad, -(2 / (1 + math.exp(-10 * step / 4000)) - 1) * unreversed_grad)
    assert_close(weight_grad, expected_weight_grad)


@pytest.mark.parametrize(
    ("name", "fuse"),
    [
        ("sum", lambda a, b, v: a + b + v),
        ("product", lambda a, b, v: a * b * v),
        ("concatenation", lambda a, b, v: torch.hstack([a, b, v])),
    ],
)
def test_baseline_fusions_match_equations(name, fuse):
    model = build_tiny_model(config=f"ccpe/fusion_{name}").eval()
    f = model(build_tiny_batch(model))
    fused = fuse(f.text["inherent"], f.text["learnable"], f.image)
    assert_close(f.logits, model.head.projector(fused))
