"""Compares each method's losses, head and step with a naive implementation of its equations."""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import combinations, product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastk.errors import UserError
from fastk.models.losses import GroupScaledLoss, LiveGramLoss
from fastk.structures import Batch
from support.training import build_tiny_model, build_tiny_runner, build_trainer

LABELS = torch.tensor([0, 1, 1, 0, 1, 0, 1, 1, 0, 1])
DOMAINS = torch.tensor([0, 0, 1, 1, 2, 2, 0, 1, 0, 0])


def run_perturbed_model(method, views=1, domains=DOMAINS, **overrides):
    """Returns a tiny model with noise added to its weights, a batch, and the batch's features."""
    model = build_tiny_model(overrides, config=f"{method}/ocim_leave_o").eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    size = model.backbone.input_size
    batch = Batch(torch.rand(views, len(LABELS), 3, size, size), labels=LABELS, domains=domains)
    batch = replace(batch, view_labels=LABELS.expand(views, -1), progress=torch.tensor(0.2))
    return model, batch, model(batch)


def assert_losses_match(model, actual, expected):
    """Compares two losses and their gradients. A dict of terms in `actual` is summed."""
    if isinstance(actual, dict):
        actual = sum(actual.values())
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    parameters = list(model.parameters())
    options = dict(retain_graph=True, materialize_grads=True)
    actual_gradients = torch.autograd.grad(actual, parameters, **options)
    expected_gradients = torch.autograd.grad(expected, parameters, **options)
    max_gradient = max(gradient.abs().max().item() for gradient in expected_gradients)
    assert max_gradient > 0
    assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=1e-4 * max_gradient)


def compute_supcon(z, keys, t):
    total = 0
    for i in range(len(z)):
        others = [j for j in range(len(z)) if j != i]
        log_sum = torch.stack([z[i] @ z[k] / t for k in others]).logsumexp(0)
        terms = [log_sum - z[i] @ z[j] / t for j in others if keys[j] == keys[i]]
        total = total + sum(terms) / len(terms)
    return total / len(z)


@pytest.mark.parametrize("domains", [DOMAINS, DOMAINS.clamp(max=1)])
def test_gd_fas_matches_equations(domains):
    model, batch, features = run_perturbed_model("gd_fas", 2, domains)
    f = features.views.flatten(0, 1)
    y = LABELS.repeat(2)
    d = domains.repeat(2)
    spoof, live = features.text["classes"].mean(dim=1)
    cosines = torch.stack([F.cosine_similarity(f, text[None]) for text in (spoof, live)], dim=1)
    logits = model.head.log_scale.exp() * cosines
    terms = model.loss(features, batch)

    masks = [(y == label) & (d == domain) for label, domain in product(range(2), range(3))]
    groups = [mask for mask in masks if mask.any()]
    losses = torch.stack([F.cross_entropy(logits[g], y[g]) * g.float().mean() for g in groups])
    u = ((losses - losses.mean()) / losses.std(correction=0)).detach()
    weights = 1 + 1.5 * (torch.sigmoid(u / (math.log(3) / 2)) - 0.5)
    assert_losses_match(model, terms["classification"], (weights * losses).sum())

    basis = torch.linalg.qr(torch.stack([spoof, live], dim=1)).Q
    residual = f - (f @ basis @ basis.T).detach()
    assert_losses_match(model, terms["orthogonal"], 0.8 * compute_supcon(residual, d, 0.1) / 19)

    projected = model.losses["projected"]
    layer_types = [type(layer).__name__ for layer in projected.projector]
    assert layer_types == ["Linear", "BatchNorm1d", "ReLU"] * 3
    h = projected.projector(f)
    assert_losses_match(
        model, terms["projected.views"], 0.1 * compute_supcon(F.normalize(h), [*range(10)] * 2, 0.8)
    )
    assert_losses_match(
        model, terms["projected.classes"], F.cross_entropy(projected.classifier(h), y)
    )


def test_group_scaled_loss_with_one_domain_and_equal_losses():
    _, batch, features = run_perturbed_model("gd_fas", 2, 0 * DOMAINS)
    features.view_logits = torch.zeros(2, 10, 2)
    batch = replace(batch, view_labels=(torch.arange(10) % 2).expand(2, -1))
    assert GroupScaledLoss(1)(features, batch) == pytest.approx(math.log(2))


@pytest.mark.parametrize(("method", "weight"), [("sa_fas", 0.1), ("gac_fas", 0.2)])
@pytest.mark.parametrize("domains", [DOMAINS, DOMAINS.clamp(max=1)])
def test_sa_fas_and_gac_fas_losses_match_equations(method, weight, domains):
    model, batch, features = run_perturbed_model(method, 2, domains)
    f = features.views.flatten(0, 1)
    y = LABELS.repeat(2)
    d = domains.repeat(2)
    if method == "sa_fas":
        scores = f @ model.head.classifiers.weight.T + model.head.classifiers.bias
    else:
        scores = 12 * F.cosine_similarity(f, model.head.direction.weight)[:, None].expand(-1, 3)
    assert_close(features.scores, scores[:10].mean(dim=1))
    losses = [
        F.binary_cross_entropy(scores[d == e, e].sigmoid(), y[d == e].float()) for e in d.unique()
    ]
    keys = [*zip(d.tolist(), y.tolist(), strict=True)]
    contrast = weight * (0.1 / 0.07) * compute_supcon(F.normalize(f), keys, 0.1)
    assert_losses_match(model, model.loss(features, batch), sum(losses) / 3 + contrast)


def build_plain_sgd_trainer(captures, method, overrides):
    """Returns a trainer on three domains, with SGD without momentum, decay or a scheduler."""
    defaults = {
        "train_cfg.optimizer.momentum": 0,
        "train_cfg.optimizer.weight_decay": 0,
        "train_cfg.scheduler": None,
        "train_cfg.paramwise_cfg": None,
        "protocol.target": None,
    }
    return build_trainer(captures, "run", f"{method}/ocim_leave_o", defaults | overrides)


def test_sa_fas_heads_align_after_start_epoch(captures):
    trainer = build_plain_sgd_trainer(
        captures, "sa_fas", {"train_cfg.optimizer.lr": 0, "train_cfg.step.start": 2}
    )
    heads = trainer.model.head.classifiers
    initial_weights = heads.weight.detach().clone()
    bias = heads.bias.detach().clone()
    steps = 2 * len(trainer.data.labels) / trainer.batch_size
    trainer.step.run(trainer, trainer.load_batch(math.ceil(steps) - 1))
    assert heads.weight.equal(initial_weights)

    batch = trainer.load_batch(math.ceil(steps))
    trainer.step.run(trainer, batch)
    v = [w / w.norm() for w in initial_weights]
    assert len(v) == 3
    for e in range(3):
        other = min((k for k in range(3) if k != e), key=lambda k: v[e] @ v[k])
        rotated = 0.995 * v[e] + 0.005 * v[other]
        assert_close(heads.weight[e], rotated / rotated.norm() * initial_weights[e].norm())

    trainer.backward = lambda _: {}
    for _ in range(600):
        trainer.step.run(trainer, batch)
    initial_directions = F.normalize(initial_weights)
    final_directions = F.normalize(heads.weight)
    assert (initial_directions @ initial_directions.T).min() < 0.5
    assert (final_directions @ final_directions.T).min() > 0.999
    assert_close((heads.weight.norm(dim=1), heads.bias), (initial_weights.norm(dim=1), bias))


@pytest.mark.parametrize("absent", [None, 1])
def test_gac_fas_step_matches_equations(captures, absent):
    options = {"train_cfg.optimizer.lr": 1, "train_cfg.stages.main.step.start": 0}
    options |= {"train_cfg.batch_size": 12, "train_cfg.stages.main.step.descent": 0.01}
    trainer = build_plain_sgd_trainer(captures, "gac_fas", options)
    batch = trainer.load_batch(0)
    if absent is not None:
        batch = batch.select(batch.domains != absent)
    batch = replace(batch, images=batch.images.double())
    model = trainer.model.double()
    present = batch.domains.unique().tolist()
    initial_model = deepcopy(model)

    def compute_terms(network, inputs=batch):
        f = network.backbone(inputs.images.flatten(0, 1))
        p = (12 * F.cosine_similarity(f, network.head.direction.weight)).sigmoid()
        y = inputs.labels.repeat(2)
        d = inputs.domains.repeat(2)
        losses = {e: F.binary_cross_entropy(p[d == e], y[d == e].double()) / 3 for e in present}
        return losses, 0.2 / 0.7 * compute_supcon(F.normalize(f), (y + 2 * d).tolist(), 0.1)

    def compute_flat_gradient(network, loss):
        options = dict(retain_graph=True, materialize_grads=True)
        gradients = torch.autograd.grad(loss, [*network.parameters()], **options)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def flatten_parameters(network):
        return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])

    reference = deepcopy(initial_model)  # its batch statistics are updated exactly once
    domain_losses, contrast = compute_terms(reference)
    gradients = [compute_flat_gradient(reference, domain_losses[e]) for e in present]
    scales = [
        parameter.abs() if "weight" in name else torch.ones_like(parameter)
        for name, parameter in initial_model.named_parameters()
    ]
    scale = torch.cat([tensor.flatten() for tensor in scales]).detach()
    initial_parameters = flatten_parameters(initial_model)
    expected_update = sum(gradients) + compute_flat_gradient(reference, contrast)
    for gradient in gradients:
        ascent = 0.1 * scale**2 * gradient / (scale * gradient).norm()
        perturbed = deepcopy(initial_model)
        point = initial_parameters + ascent - 0.01 * sum(gradients)
        torch.nn.utils.vector_to_parameters(point, perturbed.parameters())
        perturbed_losses, _ = compute_terms(perturbed)
        total_loss = sum(perturbed_losses.values())
        expected_update += compute_flat_gradient(perturbed, total_loss) / len(gradients)

    def compute_losses(inputs):
        domain_losses, contrast = compute_terms(model, inputs)
        terms = {f"classification.{e}": domain_losses.get(e, 0 * contrast) for e in range(3)}
        return {"loss": sum(terms.values()) + contrast, **terms}

    trainer.losses = compute_losses
    trainer.step.run(trainer, batch)
    assert len(present) == (3 if absent is None else 2)
    actual_update = initial_parameters - flatten_parameters(model)
    assert_close(actual_update, expected_update, rtol=1e-5, atol=1e-7)
    assert_close([*model.buffers()], [*reference.buffers()])
    assert not all(map(torch.equal, model.buffers(), initial_model.buffers(), strict=True))


def test_mvp_fas_matches_equations():
    model, batch, features = run_perturbed_model("mvp_fas")
    head = model.head
    encoder = model.text_encoder
    texts = []
    for name in ("spoof", "attack", "fake", "real", "bonafide", "genuine"):
        (tokens,) = encoder.tokenize([f"{name} face"])
        x = encoder.token_embedding(tokens) + encoder.positional_embedding[: len(tokens)]
        x = torch.cat([x[:1], model.prompts["classes"].context, x[1:]])[None]
        for block in encoder.blocks:
            x = block(x, attn_mask=encoder.causal_mask[: x.shape[1], : x.shape[1]])
        texts.append(encoder.norm(x[0, -1]) @ encoder.projection)
    texts = torch.stack(texts)
    keys, values = head.key_value(texts).chunk(2, dim=1)
    last = head.classifier[-1]
    patch_classifier = model.losses["patches"].classifier
    logits, patch_logits = [], []
    for tokens, pooled, label in zip(features.tokens, features.image, LABELS, strict=True):
        patches = head.patches(tokens[1:])
        x = patches + head.whole(pooled)
        for _ in range(3):
            a = (head.query(x) @ keys.T / math.sqrt(24)).softmax(dim=0) + 1e-8
            x = head.gru(a / a.sum(dim=1, keepdim=True) @ values, x)
            x = x + head.mlp(x)
        hidden = torch.nn.Sequential(*[*head.classifier][:-1])(x.mean(dim=0))
        logits.append(F.normalize(last.weight) @ hidden + last.bias)
        t = texts[3 * label : 3 * label + 3].mean(dim=0)
        summed = sum(torch.sigmoid(10 * F.cosine_similarity(p, t, dim=0)) * p for p in patches)
        patch_logits.append(F.normalize(patch_classifier.weight) @ summed + patch_classifier.bias)
    expected = sum(F.cross_entropy(torch.stack(rows), LABELS) for rows in (logits, patch_logits))
    assert_losses_match(model, model.loss(features, batch), expected)
    assert model(replace(batch, labels=1 - LABELS)).logits.equal(features.logits)


def test_cfpl_matches_equations():
    model, batch, features = run_perturbed_model(
        "cfpl", **{"model.losses.matching.temperature": 1e-7}
    )
    outputs = features.blocks
    content = model.prompts["content"]
    style = model.prompts["style"]
    styles = [torch.cat([outputs[i].mean(dim=1), outputs[i].std(dim=1)], dim=1) for i in range(3)]
    assert_close(style.get_encoder_states(features)[:, 0], sum(styles) / 3, atol=1e-4, rtol=1e-4)
    last = outputs[2] - outputs[2].mean(dim=1, keepdim=True)
    standardized = last / (last.square().mean(dim=1, keepdim=True) + 1e-5).sqrt()
    assert_close(content.get_encoder_states(features), standardized, atol=1e-4, rtol=1e-4)
    down, _, up, _ = model.head.gate
    text = [features.text[n] for n in ("content", "style")]
    gate = torch.sigmoid(F.relu(torch.cat(text, dim=1) @ down.weight.T) @ up.weight.T)
    assert_close(features.logits, model.head.classifier(gate * features.image))

    loss = model.losses["matching"]
    queries = features.made["queries"]
    sentences = []
    for kind in ("fake", "real"):
        (tokens,) = model.text_encoder.tokenize([f"a photo of a {kind} face."])
        mean = model.text_encoder.token_embedding(F.pad(tokens, (0, 77 - len(tokens)))).mean(dim=0)
        sentences.append(mean.expand(16, -1))
    losses = []
    for i, label in enumerate(LABELS):
        matching = sentences[label]
        negatives = [j for j in range(10) if LABELS[j] != label]
        hardest = max(negatives, key=lambda j: F.cosine_similarity(queries[j], matching).sum())
        pairs = (
            (queries[i], matching, 1),
            (queries[hardest], matching, 0),
            (queries[i], sentences[1 - label], 0),
        )
        for prompt, sentence, matches in pairs:
            logits = loss.classifier(torch.cat([prompt, sentence], dim=1)).mean(dim=0)
            losses.append(F.cross_entropy(logits, torch.tensor(matches)))
    assert_losses_match(model, loss(features, batch), sum(losses) / 30)
    assert loss(features, replace(batch, labels=0 * LABELS)).isfinite()

    unmixed = style.get_encoder_states(features)
    is_mixed = [not style.train().get_encoder_states(features).equal(unmixed) for _ in range(200)]
    assert 70 < sum(is_mixed) < 130


@pytest.mark.parametrize("released", [False, True])
def test_ssan_matches_equations(released):
    model, batch, features = run_perturbed_model("ssan", **{"model.head.released": released})
    head = model.head
    x1, x2, x3 = (features.blocks[i] for i in range(3))
    assert len(model.backbone.blocks) == 3

    def normalize_instances(x):
        variance, mean = torch.var_mean(x, dim=(2, 3), keepdim=True, correction=0)
        return (x - mean) / (variance + 1e-5).sqrt()

    def assemble_features(order):
        level2 = F.relu(normalize_instances(head.pyramid[0](x1))) + x2
        level3 = F.relu(normalize_instances(head.pyramid[1](level2))) + x3
        pooled = F.adaptive_max_pool2d(normalize_instances(head.pyramid[2](level3)), 1)
        style = head.style(pooled.flatten(1))[order]
        gamma = style[:, :16, None, None]
        beta = style[:, 16:, None, None]
        x = head.content(x3)
        for block in head.blocks:
            y = x
            if not released:
                hidden = F.relu(gamma * normalize_instances(block.convs[0](x)) + beta)
                y = block.convs[1](hidden)
            x = x + gamma * normalize_instances(y) + beta
        return head.final(x).mean(dim=(2, 3))

    torch.manual_seed(1)
    terms = model.loss(features, batch)
    torch.manual_seed(1)
    unshuffled = assemble_features(torch.arange(10))
    j = torch.rand(10).argsort()
    assert_losses_match(
        model, terms["classification"], F.cross_entropy(head.classifier(unshuffled), LABELS)
    )
    signs = torch.where(LABELS[j] == LABELS, 1, -1)
    contrast = (-signs * F.cosine_similarity(unshuffled.detach(), assemble_features(j))).mean()
    assert_losses_match(model, terms["contrast"], contrast)

    discriminator = model.losses["adversarial"].discriminator
    unreversed_loss = F.cross_entropy(
        discriminator(head.content(x3).mean(dim=(2, 3)))[:, :3], DOMAINS
    )
    assert_losses_match(discriminator, terms["adversarial"], unreversed_loss)
    strength = 2 / (1 + math.exp(-10 * 0.2)) - 1  # scales the gradient of earlier layers
    reversed_loss = -strength * unreversed_loss + ((1 + strength) * unreversed_loss).detach()
    assert_losses_match(
        torch.nn.ModuleList([model.backbone, head]), terms["adversarial"], reversed_loss
    )


def test_s_adapter_matches_equations():
    initial_model = build_tiny_model(config="s_adapter/ocim_leave_o").eval()
    plain_model = build_tiny_model(
        {"model.adapters.statistical": None, "model.losses.style": None},
        config="s_adapter/ocim_leave_o",
    )
    images = torch.rand(2, 3, 32, 32)
    assert_close(initial_model.backbone(images), plain_model.eval().backbone(images))

    model, batch, features = run_perturbed_model("s_adapter")

    def apply_quick_gelu(x):
        return x * torch.sigmoid(1.702 * x)

    def apply_adapter(site, x):
        x = apply_quick_gelu(site.down(x))
        maps = x[:, 1:].reshape(-1, 4, 4, 8).permute(0, 3, 1, 2)
        neighbours = F.unfold(maps, 3, padding=1).view(-1, 8, 9, 16)
        differences = neighbours - 0.7 * maps.flatten(2)[:, :, None]
        z = torch.einsum("bcnp,ocn->bop", differences, site.kernel.flatten(2)).view_as(maps)
        bins = torch.exp(-((site.sharpness * (z - site.centres)) ** 2))
        bins = F.unfold(bins, 3, padding=1).view(-1, 8, 9, 16).mean(dim=2)
        return site.up(apply_quick_gelu(torch.cat([x[:, :1], bins.mT], dim=1)))

    backbone = model.backbone
    sites = iter(model.adapters["statistical"].sites)
    x = backbone(batch.images[0], stop=1)
    for block in backbone.blocks:
        h = block.norm1(x)
        x = x + block.ls1(block.attn.module(h) + apply_adapter(next(sites), h))
        h = block.norm2(x)
        mlp_output = block.mlp.module(h)
        x = x + block.ls2(mlp_output + apply_adapter(next(sites), h))
    terms = model.loss(features, batch)
    logits = model.head.classifier(backbone.pool(x))
    assert_losses_match(model, terms["classification"], F.cross_entropy(logits, LABELS))

    grams = [tokens[1:].T @ tokens[1:] / (48 * 16) for tokens in mlp_output]
    live = [[grams[i] for i in range(10) if LABELS[i] and DOMAINS[i] == e] for e in range(3)]
    pairs = [pair for a, b in combinations(live, 2) for pair in zip(a, b, strict=False)]
    distance = sum((a - b).square().sum() for a, b in pairs) / len(pairs)
    assert_losses_match(
        model, terms["style"] / distance.detach(), 0.1 * distance / distance.detach()
    )
    assert LiveGramLoss()(features, replace(batch, domains=0 * DOMAINS)) == 0


def test_foundpad_matches_equations():
    model, batch, features = run_perturbed_model("foundpad")
    logits = model.head.classifier(features.image / features.image.norm(dim=1, keepdim=True))
    expected = F.binary_cross_entropy(logits.sigmoid(), F.one_hot(LABELS).float())
    assert_losses_match(model, model.loss(features, batch), expected)

    layer = model.adapters["lora"].layers[0]
    zero = torch.zeros(3 * 48, 48)
    query, key, _ = layer(zero).chunk(3)
    assert_close((query, key), (8 / math.sqrt(8) * layer.up["q"] @ layer.down["q"], 0 * key))
    draws = torch.stack([layer.train()(zero)[:48] for _ in range(400)])
    assert (draws == 0).float().mean() == pytest.approx(0.4, abs=0.02)
    assert_close(draws.mean(dim=0), query, rtol=0.25, atol=0)


@pytest.mark.parametrize(
    ("step", "message"),
    [("AlignedHeadsStep", "DomainHeads"), ("DomainAscentStep", "DomainMeanLoss")],
)
def test_step_requires_matching_component(captures, step, message):
    with pytest.raises(UserError, match=message):
        build_tiny_runner(captures, "run", {"train_cfg.step": dict(type=step)}, "ssdg/ocim_leave_o")


def test_scheduler_steps_by_epoch(captures):
    scheduler = dict(type="StepLR", step_size=2, gamma=0.5, by_epoch=True)
    trainer = build_trainer(
        captures, "run", "clip_v/ocim_leave_o", {"train_cfg.scheduler": scheduler}
    )
    for step in range(1, 30):
        trainer.optimization.update_learning_rates(step)
        epoch = step * trainer.batch_size // len(trainer.data.labels)
        assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(1e-3 * 0.5 ** (epoch // 2))
