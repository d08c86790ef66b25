"""The GPU decoder for LLaVA, run on the CPU against transformers' `generate`."""

import numpy as np
import pytest
import torch
from more_itertools import chunked
from transformers import AutoModelForImageTextToText, AutoProcessor, LlavaForConditionalGeneration

from fastk.data.captioners.image_text import LLAVA, ImageTextCaptioner, build_meta_model
from fastk.data.captioners.llava_decoding import generate_tokens, is_supported
from support.tiny_captioners import write_blip2, write_llava

PROMPT = "USER : <image> Describe ASSISTANT :"


@pytest.mark.parametrize("max_new_tokens", [1, 20])
@pytest.mark.parametrize(
    "text_options",
    [{}, dict(num_attention_heads=4, num_key_value_heads=2, attention_bias=True, mlp_bias=True)],
    ids=["multi_head", "grouped_query"],
)
def test_tokens_match_transformers_generate(tmp_path, text_options, max_new_tokens):
    write_llava(tmp_path, num_hidden_layers=3, **text_options)
    processor = AutoProcessor.from_pretrained(tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path)
    for parameter in model.parameters():  # norm weights and biases are initialized to constants
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = [2, 10, 11, 12]
    images = [*np.random.default_rng(0).integers(0, 255, (11, 32, 32, 3), np.uint8)]

    def preprocess_images(chunk):
        return processor(images=chunk, text=[PROMPT] * len(chunk), return_tensors="pt")

    expected = []
    for image in images:
        inputs = preprocess_images([image])
        output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        expected.append(output[0, inputs["input_ids"].shape[1] :].tolist())
    chunks = map(preprocess_images, chunked(images, 4))
    assert generate_tokens(model, chunks, len(images), max_new_tokens) == expected
    assert max_new_tokens == 1 or len({len(tokens) for tokens in expected}) > 1


def test_default_model_is_supported():
    assert is_supported(build_meta_model(LLAVA, "main"))


def test_logits_processor_is_unsupported(llava):
    model = AutoModelForImageTextToText.from_pretrained(llava)
    assert is_supported(model)
    model.generation_config.repetition_penalty = 1.2
    assert not is_supported(model)


def test_other_architecture_is_unsupported(tmp_path):
    assert not is_supported(AutoModelForImageTextToText.from_pretrained(write_blip2(tmp_path)))


def test_captioner_uses_decoder_on_cuda_device(llava, monkeypatch):
    images = [*np.random.default_rng(0).integers(0, 255, (11, 32, 32, 3), np.uint8)]
    captioner = ImageTextCaptioner(str(llava), "Describe", 6, batch_size=10)
    expected = captioner.describe(images)
    captioner.device = torch.device("cuda")  # the model is already loaded, and stays on the CPU
    monkeypatch.setattr(LlavaForConditionalGeneration, "generate", pytest.fail)
    assert captioner.describe(images) == expected
