"""Greedy decoding of LLaVA-1.5 for large batches on a GPU.

It computes what transformers' `generate` computes, with less memory traffic and fewer kernel
launches: the key-value cache is allocated once, element-wise operations run in place, and the
last layer processes only the last token of the prompt.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# Any other key of a generation config, such as `repetition_penalty`, may change the argmax.
GREEDY_NEUTRAL_KEYS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "num_beams", "use_cache"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}
# cuDNN attention is excluded: it builds a new plan for every sequence length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def is_supported(model: Any) -> bool:
    """Returns whether `generate_tokens` is equivalent to greedy `model.generate`."""
    config = model.config
    return bool(
        config.model_type == "llava"
        and config.vision_config.model_type == "clip_vision_model"  # fixed prompt length
        and config.text_config.model_type == "llama"
        and config.text_config.hidden_act == "silu"
        and config.text_config.rope_parameters["rope_type"] == "default"
        and not getattr(config, "quantization_config", None)
        and model.generation_config.to_diff_dict().keys() <= GREEDY_NEUTRAL_KEYS
    )


def _apply_rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _apply_rotary_embedding(heads: Tensor, cos: Tensor, sin: Tensor, output: Tensor) -> Tensor:
    """Writes the rotated `heads` [B, L, H, D] to `output`. `cos` and `sin` are [L, 1, D]."""
    half = heads.shape[-1] // 2
    torch.mul(heads, cos, out=output)
    output[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-1)
    output[..., half:].addcmul_(heads[..., :half], sin[..., half:])
    return output


def _embed_prompts(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns token embeddings [B, L, width], with image features at the image tokens."""
    token_ids = inputs["input_ids"].to(model.device)
    pixels = inputs["pixel_values"].to(model.device).to(model.dtype)
    features = torch.cat(model.get_image_features(pixel_values=pixels).pooler_output)
    is_image = token_ids == model.config.image_token_id
    return model.get_input_embeddings()(token_ids).masked_scatter(is_image[..., None], features)


class CachedDecoder:
    """LLaVA's language model with a key-value cache for `batch_size` x `max_length` tokens."""

    def __init__(self, model: Any, batch_size: int, max_length: int) -> None:
        self.language_model = model.model.language_model
        self.lm_head = model.lm_head
        config = self.language_model.config
        shape = (2, batch_size, max_length, config.num_key_value_heads, config.head_dim)
        self.caches = [self.lm_head.weight.new_empty(shape) for _ in self.language_model.layers]
        positions = torch.arange(max_length, device=model.device)[None]
        cos, sin = self.language_model.rotary_emb(self.lm_head.weight, positions)
        self.cos, self.sin = cos[0, :, None], sin[0, :, None]

    def predict_next_tokens(self, hidden: Tensor, rows: slice, position: int) -> Tensor:
        """Appends embeddings [B, L, width] to the cache's `rows`, and returns the argmax [B].

        `hidden` is overwritten. It holds whole prompts if `position` is 0, otherwise one token.
        """
        end = position + hidden.shape[1]
        layers = self.language_model.layers
        cos, sin = self.cos[position:end], self.sin[position:end]
        for layer, cache in zip(layers, self.caches, strict=True):
            attention = layer.self_attn
            mlp = layer.mlp
            keys, values = cache[:, rows, :end]
            head_shape = (-1, attention.head_dim)
            normalized = _apply_rms_norm(layer.input_layernorm, hidden)
            new_keys = attention.k_proj(normalized).unflatten(-1, head_shape)
            _apply_rotary_embedding(new_keys, cos, sin, keys[:, position:])
            values[:, position:] = attention.v_proj(normalized).unflatten(-1, head_shape)
            if layer is layers[-1]:
                hidden, normalized = hidden[:, -1:], normalized[:, -1:]
                cos, sin = cos[-1:], sin[-1:]
            queries = attention.q_proj(normalized).unflatten(-1, head_shape)
            queries = _apply_rotary_embedding(queries, cos, sin, torch.empty_like(queries))
            attended = F.scaled_dot_product_attention(
                queries.transpose(1, 2),
                keys.transpose(1, 2),
                values.transpose(1, 2),
                is_causal=queries.shape[1] > 1,
                enable_gqa=attention.num_key_value_groups > 1,
            )
            hidden += attention.o_proj(attended.transpose(1, 2).flatten(2))
            normalized = _apply_rms_norm(layer.post_attention_layernorm, hidden)
            gate = F.silu(mlp.gate_proj(normalized), inplace=True)
            hidden += mlp.down_proj(gate.mul_(mlp.up_proj(normalized)))
        return self.lm_head(_apply_rms_norm(self.language_model.norm, hidden[:, -1])).argmax(-1)


@torch.inference_mode()
def generate_tokens(
    model: Any, chunks: Iterable[Mapping[str, Tensor]], batch_size: int, max_new_tokens: int
) -> list[list[int]]:
    """Returns the new tokens of each prompt, up to and including its first EOS token.

    Args:
        model: A model for which `is_supported` is true.
        chunks: Processor outputs on the CPU, unpadded and of equal length. They are prefilled one
            at a time, so a lazy iterable preprocesses the next chunk while the GPU is busy.
        batch_size: The total number of prompts in `chunks`, which are decoded together.
        max_new_tokens: The maximum number of tokens for each prompt.
    """
    eos_token_id = model.generation_config.eos_token_id
    eos_ids = eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
    first_tokens: list[Tensor] = []
    row = 0
    for inputs in chunks:
        embeddings = _embed_prompts(model, inputs)
        chunk_size, prompt_length = embeddings.shape[:2]
        if row == 0:
            decoder = CachedDecoder(model, batch_size, prompt_length + max_new_tokens)
        rows = slice(row, row + chunk_size)
        row += chunk_size
        with sdpa_kernel(ATTENTION_BACKENDS):
            first_tokens.append(decoder.predict_next_tokens(embeddings, rows, 0))

    tokens = torch.cat(first_tokens)
    sequences = [[token] for token in tokens.tolist()]
    for position in range(prompt_length, prompt_length + max_new_tokens - 1):
        if all(sequence[-1] in eos_ids for sequence in sequences):
            break
        embeddings = model.get_input_embeddings()(tokens[:, None])
        with sdpa_kernel(ATTENTION_BACKENDS):
            tokens = decoder.predict_next_tokens(embeddings, slice(None), position)
        for sequence, token in zip(sequences, tokens.tolist(), strict=True):
            if sequence[-1] not in eos_ids:
                sequence.append(token)
    return sequences
