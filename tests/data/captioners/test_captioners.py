"""ImageTextCaptioner's prompts, cache and memory checks; CaptionFile; and `caption_view`."""

import shutil
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForImageTextToText, AutoProcessor, LlavaForConditionalGeneration

from fastk.config.loading import load_config
from fastk.data.captioners import CaptionFile, ImageTextCaptioner
from fastk.errors import UserError
from support.caption_crops import make_crops
from support.scenes import draw_scene, parse_predictions, train_run
from support.tiny_captioners import write_blip2, write_llava
from support.training import CCPE_CONFIG, TINY_MODEL, format_cfg_options, read_csv, write_image


def generate_unbatched(directory, prompt, images):
    processor = AutoProcessor.from_pretrained(directory)
    model = AutoModelForImageTextToText.from_pretrained(directory)
    for image in images:
        inputs = processor(images=image, text=prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0]
        answer = tokens[inputs["input_ids"].shape[1] :] if prompt else tokens
        yield processor.decode(answer, skip_special_tokens=True)


def test_batched_captions_match_unbatched(llava):
    captions = ImageTextCaptioner(str(llava), "Describe", 6, batch_size=3).caption(make_crops(5))
    prompt = "USER : <image> Describe ASSISTANT :"
    assert captions == list(
        generate_unbatched(llava, prompt, [crop.image for crop in make_crops(5)])
    )
    assert len(set(captions)) > 1


@pytest.mark.parametrize(
    ("instruction", "prompt"),
    [("Describe", "Question: Describe Answer:"), ("Question: w1 Answer:",) * 2, (None, None)],
)
def test_blip2_instruction_is_formatted_as_question(tmp_path, instruction, prompt):
    directory = write_blip2(tmp_path)
    captions = ImageTextCaptioner(str(directory), instruction, 6).caption(make_crops(3))
    assert captions == list(
        generate_unbatched(directory, prompt, [crop.image for crop in make_crops(3)])
    )
    assert all(captions)


def test_cache_key_includes_instruction_and_weights(tmp_path, monkeypatch):
    directory = str(write_llava(tmp_path))
    first = ImageTextCaptioner(directory, "Describe", 6).caption(make_crops(2))
    monkeypatch.setattr(ImageTextCaptioner, "describe", lambda _, images: ["new"] * len(images))
    assert ImageTextCaptioner(directory, "Describe", 6, batch_size=1).caption(make_crops(3)) == [
        *first,
        "new",
    ]
    assert ImageTextCaptioner(directory, "w1", 6).caption(make_crops(1)) == ["new"]
    assert ImageTextCaptioner(directory, "Describe", 7).caption(make_crops(1)) == ["new"]
    write_llava(tmp_path, seed=1)
    assert ImageTextCaptioner(directory, "Describe", 6).caption(make_crops(1)) == ["new"]


def test_long_instruction_allows_full_clip_context():
    for name in ("ccpe/complicated_instruction", "ccpe/blip2_complicated"):
        assert load_config(name).captioner.max_new_tokens >= 75


def record_generate_calls(monkeypatch, max_batch_size=100):
    """Returns a list that collects each batch's token ids. Larger batches raise out-of-memory."""
    batches = []
    original_generate = LlavaForConditionalGeneration.generate

    def generate_and_record(model, **inputs):
        if len(inputs["input_ids"]) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        batches.append(inputs["input_ids"].tolist())
        return original_generate(model, **inputs)

    monkeypatch.setattr(LlavaForConditionalGeneration, "generate", generate_and_record)
    return batches


@pytest.mark.parametrize("start", ["", "{{ bos_token }} "])
def test_prompt_has_one_bos_token(tmp_path, monkeypatch, start):
    processor = AutoProcessor.from_pretrained(write_llava(tmp_path))
    bos_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    processor.tokenizer.backend_tokenizer.post_processor = bos_processor
    processor.chat_template = start + processor.chat_template
    processor.save_pretrained(tmp_path)
    batches = record_generate_calls(monkeypatch)
    ImageTextCaptioner(str(tmp_path), "Describe", 2).caption(make_crops(1))
    assert batches[0][0].count(1) == 1


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Points a hub model's main branch to new weights, in a hub cache that is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--tiny--llava"

    def move_main(seed):
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(str(seed) * 40)
        return write_llava(repository / "snapshots" / (str(seed) * 40), seed)

    return move_main


def test_cache_key_includes_resolved_commit(publish):
    prompt = "USER : <image> Describe ASSISTANT :"
    images = [crop.image for crop in make_crops(3)]
    for seed in (0, 1):
        expected = list(generate_unbatched(publish(seed), prompt, images))
        assert ImageTextCaptioner("tiny/llava", "Describe", 6).caption(make_crops(3)) == expected


def mock_gpu(monkeypatch, free_bytes):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, free_bytes))


def test_cache_key_includes_dtype_and_library_version(llava, monkeypatch):
    ImageTextCaptioner(str(llava), "Describe", 6).caption(make_crops(1))
    mock_gpu(monkeypatch, 2**30)
    monkeypatch.setattr(ImageTextCaptioner, "describe", lambda *_: ["new"])
    assert ImageTextCaptioner(str(llava), "Describe", 6, device="cuda").caption(make_crops(1)) == [
        "new"
    ]
    monkeypatch.setattr("fastk.data.captioners.image_text.version", lambda _: "99")
    assert ImageTextCaptioner(str(llava), "Describe", 6).caption(make_crops(1)) == ["new"]


def test_cached_captions_load_without_model(publish, monkeypatch):
    repository = publish(0).parents[1]
    first = ImageTextCaptioner("tiny/llava", "Describe", 6).caption(make_crops(2))
    mock_gpu(monkeypatch, 0)
    for _ in ("too little memory", "and no model either"):
        captioner = ImageTextCaptioner("tiny/llava", "Describe", 6, device="cuda")
        captioner.check()
        assert captioner.caption(make_crops(2)) == first
        with pytest.raises(UserError, match="The captioner tiny/llava"):
            captioner.caption(make_crops(3))
        shutil.rmtree(repository, ignore_errors=True)


def test_llava_fits_16_gb_gpu(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: "commit/config.json")
    mock_gpu(monkeypatch, 14 * 2**30)
    ImageTextCaptioner(device="cuda").check()
    mock_gpu(monkeypatch, 13 * 2**30)
    with pytest.raises(UserError, match="needs about"):
        ImageTextCaptioner(device="cuda").check()


def test_batch_size_is_limited_by_free_memory(llava, monkeypatch):
    weights = 4 * AutoModelForImageTextToText.from_pretrained(llava).num_parameters()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1.1 * weights))
    batches = record_generate_calls(monkeypatch)
    ImageTextCaptioner(str(llava), "Describe", 2).caption(make_crops(8))
    assert [len(batch) for batch in batches] == [3, 3, 2]


def test_batch_size_is_halved_on_out_of_memory(llava, monkeypatch):
    images = [crop.image for crop in make_crops(9)]
    expected = list(generate_unbatched(llava, "USER : <image> Describe ASSISTANT :", images))
    record_generate_calls(monkeypatch, max_batch_size=2)
    assert ImageTextCaptioner(str(llava), "Describe", 6).caption(make_crops(9)) == expected
    record_generate_calls(monkeypatch, max_batch_size=0)
    with pytest.raises(UserError, match="ran out of memory"):
        ImageTextCaptioner(str(llava), "w1", 6).caption(make_crops(2))


def test_interrupted_captioning_resumes_from_cache(llava, monkeypatch):
    captioner = ImageTextCaptioner(str(llava), batch_size=4)
    batch_sizes = []

    def describe_or_interrupt(images):
        batch_sizes.append(len(images))
        if len(batch_sizes) == 3:
            raise KeyboardInterrupt
        return [str(image[0, 0]) for image in images]

    monkeypatch.setattr(captioner, "describe", describe_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        captioner.caption(make_crops(11))
    assert captioner.caption(make_crops(11)) == [str(crop.image[0, 0]) for crop in make_crops(11)]
    assert batch_sizes == [4, 4, 3, 3]


def test_memory_check_precedes_download(fastk, captures, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=16 * 2**30))
    monkeypatch.setattr(AutoModelForImageTextToText, "from_pretrained", pytest.fail)
    result = fastk(
        "train",
        CCPE_CONFIG,
        "--data",
        captures,
        *format_cfg_options(TINY_MODEL | {"device": "cpu"}),
    )
    assert result.code == 2
    assert "llava-1.5-7b-hf needs about 27.1 GiB" in result.err
    assert "captioner.model=HuggingFaceTB/SmolVLM-256M-Instruct" in result.err


def test_memory_estimate_uses_model_config(llava, monkeypatch):
    weights = (
        AutoModelForImageTextToText.from_pretrained(llava).num_parameters() * torch.float32.itemsize
    )
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2 * weights))
    ImageTextCaptioner(str(llava)).check()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=weights))
    with pytest.raises(UserError, match="needs about"):
        ImageTextCaptioner(str(llava)).check()


def test_caption_file_matches_frame_then_file():
    Path("c.csv").write_text(
        'path,frame,caption\n0.mp4,,"whole, clip"\n1.mp4,,no\n1.mp4,6,six\n2.mp4,7,no\n'
    )
    assert CaptionFile("c.csv").caption(make_crops(2)) == ["whole, clip", "six"]
    with pytest.raises(UserError, match=r"2\.mp4, frame 6"):
        CaptionFile("c.csv").caption(make_crops(3))
    Path("c.csv").write_text("path,caption\n0.mp4,one\n0.mp4,two\n")
    with pytest.raises(UserError, match=r"line 3: .* already has another caption"):
        CaptionFile("c.csv")


@pytest.mark.parametrize(("view", "side"), [(None, 40), (2, 80), ("frame", (96 * 160) ** 0.5)])
def test_caption_view_applies_to_training_and_prediction(fastk, view, side):
    expected_brightness = {}
    for directory, n in product(("a", "b", "c"), range(8)):
        image = draw_scene((n % 2, 60, 28, 40), seed=len(expected_brightness))
        path = Path("data", directory, ("spoof", "live")[n % 2], f"{directory}{n // 2}", "0.png")
        expected_brightness[str(write_image(path, image).absolute())] = image.sum() / 3 / side**2
    crop = {"protocol.crop.detector.type": "Patches", "protocol.crop.scale": 1}
    run = train_run(Path("data").absolute(), "run", crop | {"caption_view": view}, CCPE_CONFIG)
    for row in (rows := read_csv((run / "scores/target.csv").read_text())):
        assert int(row["caption"].split()[-1]) == pytest.approx(
            expected_brightness[row["path"]], rel=0.1
        )
    (prediction,) = parse_predictions(fastk("predict", run, rows[0]["path"], "--json"))
    assert prediction["score"] == pytest.approx(float(rows[0]["score"]), abs=1e-5)
