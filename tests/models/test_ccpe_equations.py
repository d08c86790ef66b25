"""Compares each equation of CCPE with a naive, per-sample implementation."""

import math

import open_clip
import pytest
import torch
from torch.testing import assert_close

from fastk.config.loading import load_config
from fastk.models.heads import CirculantFusion, GatedFusion
from fastk.models.losses import KnowledgeGuidedLoss
from fastk.structures import Features
from support.training import CCPE_CONFIG, build_tiny_batch, build_tiny_model


def apply_gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def apply_linear(layer, x):
    return x @ layer.weight.T + layer.bias


def apply_layer_norm(layer, x):
    centred = x - x.mean(-1, keepdim=True)
    std = (centred.square().mean(-1, keepdim=True) + layer.eps).sqrt()
    return centred / std * layer.weight + layer.bias


def build_circulant(a):
    n = len(a)
    return torch.stack([torch.stack([a[(j - i) % n] for j in range(n)]) for i in range(n)])


def compute_equation_3(prompt, encoder_states):
    """One BLIP-2 layer with one head: self-attention, cross-attention, MLP, each post-norm."""

    def apply_attention(block, x, memory):
        attention = block.attention
        q = apply_linear(attention.query, x)
        k = apply_linear(attention.key, memory)
        v = apply_linear(attention.value, memory)
        attended = (q @ k.T / math.sqrt(q.shape[-1])).softmax(-1) @ v
        return apply_layer_norm(
            block.output.LayerNorm, x + apply_linear(block.output.dense, attended)
        )

    (layer,) = prompt.qformer.encoder.layer
    x = apply_layer_norm(prompt.qformer.layernorm, prompt.queries)
    x = apply_attention(layer.attention, x, x)
    x = apply_attention(layer.crossattention, x, encoder_states)
    hidden = apply_gelu(apply_linear(layer.intermediate_query.dense, x))
    return apply_layer_norm(
        layer.output_query.LayerNorm, x + apply_linear(layer.output_query.dense, hidden)
    )


def compute_equation_4(encoder, embeddings, eos):
    """The text encoder on all 77 positions."""
    x = (embeddings + encoder.positional_embedding)[None]
    for block in encoder.blocks:
        x = block(x, attn_mask=encoder.causal_mask)
    return apply_layer_norm(encoder.norm, x[0, eos]) @ encoder.projection


def compute_equation_5(loss, inherent, learnable):
    cosines = []
    for t_i, t_l in zip(inherent, learnable, strict=True):
        target = t_i @ loss.monitor.weight.T
        cosines.append(target @ t_l / (target @ target).sqrt() / (t_l @ t_l).sqrt())
    return 1 - sum(cosines) / len(cosines)


def compute_equation_6(fusion, t_i, t_l):
    squeezed = torch.stack([t_i.sum() / len(t_i), t_l.sum() / len(t_l)])
    hidden = apply_linear(fusion.gate[1], apply_linear(fusion.gate[0], squeezed))
    a_i, a_l = 1 / (1 + (-apply_gelu(hidden)).exp())
    return a_i * t_i + a_l * t_l


def compute_equation_7(fusion, text, image, cross_modal=False):
    s, v = text @ fusion.reduce_text.weight.T, image @ fusion.reduce_image.weight.T
    if cross_modal:
        return build_circulant(s) @ v + build_circulant(v) @ s
    return build_circulant(s) @ s + build_circulant(v) @ v


def test_reference_circulant_rotates_right():
    assert build_circulant(torch.tensor([1, 2, 3])).tolist() == [[1, 2, 3], [3, 1, 2], [2, 3, 1]]


@pytest.mark.parametrize("attend_to", ["image", "tokens"])
def test_learnable_prompt_matches_equation_3(attend_to):
    model = build_tiny_model({"model.prompts.learnable.attend_to": attend_to}).eval()
    prompt = model.prompts["learnable"]
    for parameter in prompt.parameters():  # the default std is too small to detect an error
        torch.nn.init.normal_(parameter, std=0.3)
    batch = build_tiny_batch(model)
    features = model(batch)
    encoder_states = features.tokens if attend_to == "tokens" else features.image[:, None]
    assert encoder_states.shape[1] == (17 if attend_to == "tokens" else 1)
    expected = torch.stack([compute_equation_3(prompt, states) for states in encoder_states])
    assert_close(prompt(features, batch).context, expected)


def test_knowledge_guided_loss_matches_equation_5():
    loss = KnowledgeGuidedLoss(6)
    features = Features(torch.empty(0))
    features.text = {"inherent": torch.randn(5, 6), "learnable": torch.randn(5, 6)}
    assert_close(loss(features, None), compute_equation_5(loss, *features.text.values()))


def test_language_fusion_matches_equation_6():
    fusion = GatedFusion([6, 6])
    t_i = torch.randn(5, 6) + 2
    t_l = torch.randn(5, 6) - 3
    expected = [compute_equation_6(fusion, *pair) for pair in zip(t_i, t_l, strict=True)]
    assert_close(fusion(t_i, t_l), torch.stack(expected))


@pytest.mark.parametrize("cross_modal", [False, True])
def test_modality_fusion_matches_equation_7(cross_modal):
    fusion = CirculantFusion([6, 9], width=7, cross_modal=cross_modal)
    text, image = torch.randn(5, 6), torch.randn(5, 9)
    expected = [
        compute_equation_7(fusion, *pair, cross_modal) for pair in zip(text, image, strict=True)
    ]
    assert_close(fusion(text, image), torch.stack(expected))


def test_model_matches_equations_2_to_9():
    model = build_tiny_model().eval()
    batch = build_tiny_batch(model)
    encoder = model.text_encoder
    head = model.head
    vocabulary = encoder.token_embedding.weight
    sos, eos = open_clip.tokenize([""])[0, :2]
    inherent = []
    learnable = []
    probabilities = []
    for image, caption in zip(batch.images[0], batch.captions, strict=True):
        v = model.backbone(image[None])[0]
        padded = torch.cat([caption, torch.zeros(77 - len(caption), dtype=torch.long)])
        inherent.append(
            compute_equation_4(encoder, vocabulary[padded], caption.tolist().index(eos))
        )
        queries = compute_equation_3(model.prompts["learnable"], v[None])
        layout = torch.cat([vocabulary[sos][None], queries, vocabulary[[eos] + [0] * 67]])
        learnable.append(compute_equation_4(encoder, layout, 9))
        text = compute_equation_6(head.language, inherent[-1], learnable[-1])
        z = compute_equation_7(head.modality, text, v)
        hidden = apply_gelu(apply_linear(head.projector[0], z))
        probabilities.append(apply_linear(head.projector[2], hidden).softmax(0))
    cross_entropy = -sum(p[y].log() for p, y in zip(probabilities, batch.labels, strict=True)) / 4
    knowledge = compute_equation_5(model.losses["knowledge"], inherent, learnable)

    features = model(batch)
    assert_close(features.text["inherent"], torch.stack(inherent))
    assert_close(features.text["learnable"], torch.stack(learnable))
    assert_close(features.scores.sigmoid(), torch.stack(probabilities)[:, 1])
    assert_close(
        model.loss(features, batch), {"classification": cross_entropy, "knowledge": knowledge}
    )


@pytest.mark.parametrize("term", ["classification", "knowledge"])
def test_gradients_skip_only_the_text_encoder(term):
    model = build_tiny_model()
    model.set_trainable(load_config(CCPE_CONFIG).train_cfg.stages.main.trainable)
    batch = build_tiny_batch(model)
    model.loss(model(batch), batch)[term].backward()
    names_with_gradient = {
        n for n, p in model.named_parameters() if p.grad is not None and p.grad.any()
    }
    assert {
        f"backbone.{name}" for name, _ in model.backbone.named_parameters()
    } <= names_with_gradient
    layer = "prompts.learnable.qformer.encoder.layer.0"
    assert {
        "prompts.learnable.queries",
        f"{layer}.crossattention.attention.value.weight",
    } <= names_with_gradient
    assert all(parameter.grad is None for parameter in model.text_encoder.parameters())
