"""Captions from any transformers image-text model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from more_itertools import chunked
from safetensors import SafetensorError

from fastk.cache.storage import Cache, hash_file_cached
from fastk.common.device import get_free_memory, uses_bf16
from fastk.common.onednn import enable_onednn
from fastk.data.captioners import llava_decoding
from fastk.data.captioners.pixels import PixelCaptioner
from fastk.errors import UserError
from fastk.registry import CAPTIONERS
from fastk.runtime.common.downloads import find_download_cause
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.media.discovery import walk_files

INSTRUCTION = "Summarize the visual content of the image in one sentence."  # CCPE's
LLAVA = "llava-hf/llava-1.5-7b-hf"
SMALL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MEMORY_PER_IMAGE = 1 / 32  # of the weights, for activations and the attention cache
GPU_BATCH_SIZE, CPU_BATCH_SIZE = 128, 8
PREFILL_CHUNK_SIZE = 8  # images, or about 4,800 LLaVA tokens; it bounds the activations' memory


def build_meta_model(name: str, revision: str, local_files_only: bool = False) -> Any:
    """Builds the model `name` at `revision` on the meta device, without weights.

    The default LLaVA uses transformers' default config, so it needs no download.
    """
    from transformers import AutoConfig, AutoModelForImageTextToText, LlavaConfig

    hub_options = {"revision": revision, "local_files_only": local_files_only}
    if name == LLAVA:
        config = LlavaConfig(dtype=torch.float16)
    else:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub_options)
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config, trust_remote_code=False)


def _resolve_commit(name: str, revision: str, local_files_only: bool) -> str:
    """Returns the commit hash of `revision`, a branch or tag of the hub model `name`."""
    from huggingface_hub import hf_hub_download

    file = hf_hub_download(
        name, "config.json", revision=revision, local_files_only=local_files_only
    )
    return Path(file).parent.name


@CAPTIONERS.register_module()
class ImageTextCaptioner(PixelCaptioner):
    """Captions each RGB crop [H, W, 3] with a transformers model, by greedy decoding.

    Args:
        model: A hub name or a local directory.
        instruction: A chat model gets it as the user's turn, and BLIP-2 as a question. Other
            models continue it as plain text. With None, the model gets only the image.
        max_new_tokens: The longest caption, in the model's tokens.
        revision: The hub branch, tag or commit.
        processor_options: Keyword arguments for the call of the model's processor.
        batch_size: The maximum batch size; by default 128 on CUDA and 8 elsewhere. It is reduced
            to fit the free memory.
        device: Where the model runs. fastk sets it.
    """

    def __init__(
        self,
        model: str = LLAVA,
        instruction: str | None = INSTRUCTION,
        max_new_tokens: int = 64,
        revision: str = "main",
        processor_options: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        self.name = model
        self.instruction = instruction
        self.max_new_tokens = max_new_tokens
        self.processor_options = {**(processor_options or {})}
        self.device = torch.device(device)
        default_dtype = torch.float16 if self.device.type == "cuda" else torch.float32
        self.dtype = torch.bfloat16 if uses_bf16(self.device) else default_dtype
        directory = Path(model)
        weights: str | list[str] = model
        if directory.is_dir():
            weights = [hash_file_cached(file) for file in walk_files(directory)]
        self._settings_digest = hash_values(
            weights, revision, instruction, max_new_tokens, self.processor_options
        )
        self.revision = revision
        self._load_error = ""  # why the model cannot run on this machine
        self._provenance = self._resolve_provenance(needs_download=not directory.is_dir())
        if batch_size is None:
            batch_size = GPU_BATCH_SIZE if self.device.type == "cuda" else CPU_BATCH_SIZE
        decoding_code = hash_file_cached(Path(llava_decoding.__file__))
        super().__init__([self._settings_digest, self._provenance, decoding_code], batch_size)

    def _resolve_provenance(self, needs_download: bool) -> str:
        """Returns the commit, dtype and transformers version as text, and pins `revision`.

        If the model cannot run on this machine, returns the text last stored for these settings,
        so that captions cached on a larger machine can be read without the model.
        """
        runtime = f"{self.dtype} {version('transformers')}"
        if needs_download:
            with suppress(OSError, ValueError):
                self.revision = _resolve_commit(self.name, self.revision, local_files_only=True)
                needs_download = False
        stored_origin = Cache("caption_origins").get_text(self._settings_digest)
        if needs_download or stored_origin != f"{self.revision} {runtime}":
            try:
                self._compute_max_batch_size()
                if needs_download:
                    with self._convert_load_errors():
                        self.revision = _resolve_commit(
                            self.name, self.revision, local_files_only=False
                        )
            except UserError as error:
                self._load_error = str(error)
                return stored_origin or ""
        return f"{self.revision} {runtime}"

    @contextmanager
    def _convert_load_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not Path(self.name).is_dir() and (cause := find_download_cause(error)):
                failure = f"could not be downloaded: {cause}"
            elif isinstance(error, OSError | RuntimeError | ValueError | SafetensorError):
                failure = f"could not be loaded: {str(error).partition('\n')[0]}"
            else:
                raise
            raise UserError(
                f"The captioner {self.name} {failure}\n"
                "captioner.model names a transformers image-text model on the hub or on disk."
            ) from None

    def _create_memory_error(self, cause: str) -> UserError:
        return UserError(
            f"The captioner {self.name} {cause}. Use the small one:\n"
            f"  --cfg-options captioner.model={SMALL_MODEL}\n"
            "or captions made elsewhere:\n"
            "  --cfg-options captioner.type=CaptionFile captioner.path=captions.csv"
        )

    def _compute_max_batch_size(self) -> int:
        """Returns the batch size that fits in free memory. Raises if one image does not fit."""
        if self._load_error:
            raise UserError(self._load_error)
        with self._convert_load_errors():
            architecture = build_meta_model(self.name, self.revision)
        weight_bytes = architecture.num_parameters() * self.dtype.itemsize
        # transformers memory-maps weights of the right dtype, but converts others in host memory.
        if self.device.type == "cuda" and architecture.dtype != self.dtype:
            self._require_free_memory(torch.device("cpu"), weight_bytes)
        free_bytes = self._require_free_memory(self.device, weight_bytes * (1 + MEMORY_PER_IMAGE))
        return max(int((free_bytes / weight_bytes - 1) / MEMORY_PER_IMAGE), 1)

    def _require_free_memory(self, device: torch.device, required_bytes: float) -> int:
        """Returns the free bytes on `device`, or raises if they are fewer than `required_bytes`."""
        if (free_bytes := get_free_memory(device)) < required_bytes:
            raise self._create_memory_error(
                f"needs about {required_bytes / 2**30:.1f} GiB on {device}, "
                f"and {free_bytes / 2**30:.1f} GiB is free. Its weights were not downloaded"
            )
        return free_bytes

    def check(self) -> None:
        if not self.cache.directory.exists():
            self._compute_max_batch_size()

    @cached_property
    def _processor_and_model(self) -> tuple[Any, Any]:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self.batch_size = min(self.batch_size, self._compute_max_batch_size())
        hub_options: dict[str, Any] = {"revision": self.revision, "trust_remote_code": False}
        with self._convert_load_errors():
            processor = AutoProcessor.from_pretrained(self.name, **hub_options)
            model = AutoModelForImageTextToText.from_pretrained(
                self.name, dtype=self.dtype, **hub_options
            )
        Cache("caption_origins").put_text(self._settings_digest, self._provenance)
        if hasattr(processor.image_processor, "do_image_splitting"):
            # Tiling a face crop adds no information, at over ten times the cost.
            processor.image_processor.do_image_splitting = False
        try:
            return processor, model.to(self.device).eval()
        except torch.OutOfMemoryError:
            raise self._create_memory_error(f"does not fit on {self.device}") from None

    def describe(self, images: list[np.ndarray]) -> list[str]:
        """Returns one caption for each image. If memory runs out, the batch size is halved."""
        processor, model = self._processor_and_model
        captions: list[str] = []
        while batch := images[len(captions) :][: self.batch_size]:
            try:
                captions += self._generate_captions(processor, model, batch)
            except (RuntimeError, MemoryError) as error:
                # Only CUDA has a dedicated out-of-memory exception class.
                if "memory" not in f"{type(error).__name__} {error}".lower():
                    raise
                if len(batch) == 1:
                    raise self._create_memory_error(f"ran out of memory on {self.device}") from None
                self.batch_size = len(batch) // 2
        return captions

    def _preprocess_images(self, processor: Any, model: Any, images: list[np.ndarray]) -> Any:
        """Returns the model's inputs on the CPU: `images`, each with the same prompt."""
        prompt = self.instruction
        image_inputs: list[Any] = images
        options = self.processor_options
        if getattr(processor, "chat_template", None):
            content = [{"type": "image"}, {"type": "text", "text": prompt or ""}]
            turn = {"role": "user", "content": content}
            prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
            image_inputs = [[image] for image in images]
        elif prompt and model.config.model_type == "blip-2" and "Answer:" not in prompt:
            # BLIP-2 generates an empty answer unless the prompt has this format.
            prompt = f"Question: {prompt.removeprefix('Question:').strip()} Answer:"
        if prompt and (bos_token := processor.tokenizer.bos_token) and prompt.startswith(bos_token):
            options = {"add_special_tokens": False} | options
        text = [prompt] * len(images) if prompt else None
        return processor(images=image_inputs, text=text, return_tensors="pt", **options)

    def _generate_captions(self, processor: Any, model: Any, images: list[np.ndarray]) -> list[str]:
        # `processor_options` can add padding, which `llava_decoding` does not mask.
        is_unpadded_gpu_batch = self.device.type == "cuda" and not self.processor_options
        if is_unpadded_gpu_batch and llava_decoding.is_supported(model):
            chunks = chunked(images, PREFILL_CHUNK_SIZE)
            inputs = (self._preprocess_images(processor, model, chunk) for chunk in chunks)
            tokens = llava_decoding.generate_tokens(model, inputs, len(images), self.max_new_tokens)
            answers = processor.batch_decode(tokens, skip_special_tokens=True)
        else:
            answers = self._generate_with_transformers(processor, model, images)
        return [" ".join(answer.split()) for answer in answers]

    def _generate_with_transformers(
        self, processor: Any, model: Any, images: list[np.ndarray]
    ) -> list[str]:
        inputs = self._preprocess_images(processor, model, images).to(self.device, self.dtype)
        with torch.inference_mode(), enable_onednn(self.device):
            tokens = model.generate(
                **inputs, max_new_tokens=self.max_new_tokens, do_sample=False, num_beams=1
            )
        # A decoder-only model repeats the prompt before its answer.
        prompt_tokens = inputs["input_ids"][0] if "input_ids" in inputs else []
        prompt = processor.decode(prompt_tokens, skip_special_tokens=True)
        answers = processor.batch_decode(tokens, skip_special_tokens=True)
        return [answer.removeprefix(prompt) for answer in answers]
