"""Real captioner architectures with a few random weights, saved as transformers saves them."""

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "USER", "ASSISTANT", "Describe", ":"]
WORDS += [f"w{n}" for n in range(40)]
SIZES = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
VISION = dict(**SIZES, image_size=32, patch_size=8, initializer_range=0.3)
TEXT = dict(**SIZES, vocab_size=len(WORDS), pad_token_id=0, bos_token_id=1, eos_token_id=2)
CHAT_TEMPLATE = (
    "{% for m in messages %}USER : {% for c in m['content'] %}"
    "{% if c['type'] == 'image' %}<image> {% else %}{{ c['text'] }} {% endif %}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}ASSISTANT :{% endif %}"
)


def _build_tokenizer(**options):
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        **options,
    )


def write_llava(directory, seed=0, **text_options):
    torch.manual_seed(seed)
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**VISION),
        text_config=tf.LlamaConfig(**TEXT | text_options, initializer_range=0.3),
        image_token_index=WORDS.index("<image>"),
        vision_feature_layer=-1,
    )
    tf.LlavaForConditionalGeneration(config).save_pretrained(directory)
    tf.LlavaProcessor(
        tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        _build_tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(directory)
    return directory


def write_blip2(directory):
    """Writes a BLIP-2 model, which has no chat template."""
    torch.manual_seed(0)
    config = tf.Blip2Config(
        vision_config=VISION,
        qformer_config=SIZES,
        text_config=dict(**TEXT, model_type="opt", ffn_dim=32, init_std=0.3),
        num_query_tokens=2,
        image_token_index=WORDS.index("<image>"),
        initializer_range=0.3,
    )
    tf.Blip2ForConditionalGeneration(config).save_pretrained(directory)
    images = tf.BlipImageProcessor(size={"height": 32, "width": 32})
    tf.Blip2Processor(images, _build_tokenizer(), num_query_tokens=2).save_pretrained(directory)
    return directory
