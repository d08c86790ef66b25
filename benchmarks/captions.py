"""Times LLaVA-1.5-7B's captions on a GPU, beside transformers' `generate` in batches of 8.

The weights are random, so no download is needed and every caption has `--tokens` tokens. Without
a GPU it times the small captioner, which is downloaded, and `--tokens` is the maximum.

python benchmarks/captions.py
"""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from more_itertools import chunked
from tokenizers import Tokenizer, models, pre_tokenizers

from fastk.common.device import choose_device, get_device_name
from fastk.data.captioners.image_text import INSTRUCTION, SMALL_MODEL, ImageTextCaptioner
from fastk.runtime.faces.inputs import Crop

BASELINE_BATCH_SIZE = 8
CHAT_TEMPLATE = "USER: <image>\n{{ messages[0].content[1].text }} ASSISTANT:"


def build_processor(config: transformers.LlavaConfig) -> Any:
    """Returns LLaVA's processor with a placeholder vocabulary of the same size."""
    special_tokens = {0: "<unk>", 1: "<s>", 2: "</s>", config.image_token_id: "<image>"}
    vocabulary = {special_tokens.get(i, f"w{i}"): i for i in range(config.text_config.vocab_size)}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    # 21 tokens for the text of the prompt, about as many as Llama's tokenizer produces.
    backend.pre_tokenizer = pre_tokenizers.FixedLength(4)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", extra_special_tokens={"image_token": "<image>"}
    )
    size = config.vision_config.image_size
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": size}, crop_size=size),
        tokenizer,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    )


def build_captioner(
    config: transformers.LlavaConfig, device: torch.device, token_count: int
) -> ImageTextCaptioner:
    """Returns a captioner with default settings and random weights."""
    config.text_config.vocab_size = 32064  # as in the published checkpoint
    config.text_config.eos_token_id = None
    config.save_pretrained("llava")
    captioner = ImageTextCaptioner("llava", max_new_tokens=token_count, device=device)
    captioner.batch_size = min(captioner.batch_size, captioner._compute_max_batch_size())
    with device:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=captioner.dtype)
    captioner._processor_and_model = build_processor(config), model.eval()
    return captioner


def generate_baseline_captions(captioner: ImageTextCaptioner, crops: Sequence[Crop]) -> list[str]:
    """Captions `crops` as transformers' documentation does, with the same weights."""
    processor, model = captioner._processor_and_model
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": INSTRUCTION}]}
    prompt, captions = processor.apply_chat_template([turn], add_generation_prompt=True), []
    for batch in chunked(([crop.image] for crop in crops), BASELINE_BATCH_SIZE):
        inputs = processor(images=batch, text=[prompt] * len(batch), return_tensors="pt")
        inputs = inputs.to(model.device, model.dtype)
        with torch.inference_mode():
            tokens = model.generate(**inputs, max_new_tokens=captioner.max_new_tokens)
        new_tokens = tokens[:, inputs["input_ids"].shape[1] :]
        captions += processor.batch_decode(new_tokens, skip_special_tokens=True)
    return captions


def create_crops(count: int) -> list[Crop]:
    """Returns crops of noise, which differ between calls and therefore miss the caption cache."""
    images = np.random.default_rng().integers(0, 256, (count, 224, 224, 3), np.uint8)
    return [Crop.from_arrays({"image": image}, Path()) for image in images]


def measure_throughput(caption: Callable[[Sequence[Crop]], list[str]], batch_size: int) -> float:
    """Returns captions per second after a warm-up: over 4 batches on a GPU, otherwise over one."""
    has_gpu = torch.cuda.is_available()
    caption(create_crops(batch_size if has_gpu else 1))
    crops = create_crops((4 if has_gpu else 1) * batch_size)
    start_time = time.perf_counter()
    caption(crops)
    return len(crops) / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=24, help="the length of each caption")
    arguments = parser.parse_args()
    device = choose_device(None)
    print(f"{get_device_name(device)}, torch {torch.__version__}")
    with TemporaryDirectory() as directory, chdir(directory):
        os.environ["FASTK_CACHE"] = str(Path(directory, "cache"))
        if device.type == "cuda":
            captioner = build_captioner(transformers.LlavaConfig(), device, arguments.tokens)
        else:
            captioner = ImageTextCaptioner(SMALL_MODEL, max_new_tokens=arguments.tokens)
        baseline_rate = measure_throughput(
            partial(generate_baseline_captions, captioner), BASELINE_BATCH_SIZE
        )
        rate = measure_throughput(captioner.caption, captioner.batch_size)
    print(
        f"{captioner.name}, {arguments.tokens} tokens, batch size {captioner.batch_size}: "
        f"{rate:.2f} captions/s   generate {baseline_rate:.2f} ({rate / baseline_rate:.1f}x)"
    )


if __name__ == "__main__":
    main()
