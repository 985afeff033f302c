"""Tiny vision-language models and processors of real transformers classes, and rows to show them."""

import av
import numpy
import torch
import transformers as hf
from PIL import Image

from tests import tiny

SPECIAL = (
    "<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>",
    "<|box_start|>", "<|box_end|>",
)  # fmt: skip


def chatml(image, video):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for c in m.content %}{% if c.type == 'image' %}" + image + "{% elif c.type == 'video' %}" + video
        + "{% else %}{{ c.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
    )  # fmt: skip


# Like SmolVLM's: it takes only blocks, and its header depends on the first one.
BLOCKS_ONLY = (
    "{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for c in m.content %}{{ '<image>' if c.type == 'image' else c.text }}{% endfor %}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Like LLaVA's: it moves a message's images before its text.
PICTURES_FIRST = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for c in m.content | selectattr('type', 'equalto', 'image') %}<image>{{ '\n' }}{% endfor %}"
    "{% for c in m.content | selectattr('type', 'equalto', 'text') %}{{ c.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT: {% endif %}"
)
TEXT = tiny.SIZES | {"vocab_size": tiny.VOCABULARY + 16, "max_position_embeddings": 1024}
VIT = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16,
    "patch_size": 4, "initializer_range": 0.2,
}  # fmt: skip
SQUARE = {"height": 16, "width": 16}


def _qwen(name, vision, text=None, videos=hf.Qwen2VLVideoProcessor, processor=None):
    def build():
        tokenizer = tiny.tokenizer(None, SPECIAL)
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        rope |= {"mrope_interleaved": True} if "3" in name else {}  # as published: vLLM goes by it
        config = getattr(hf, f"{name}Config")(
            text_config=TEXT | {"rope_parameters": rope} | (text or {}),
            vision_config={"depth": 3, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2} | vision,
            image_token_id=2, video_token_id=3, vision_start_token_id=4, vision_end_token_id=5,
        )  # fmt: skip
        template = chatml(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")))
        parts = hf.Qwen2VLImageProcessor(patch_size=4), tokenizer, videos(patch_size=4)
        return config, getattr(hf, f"{processor or name}Processor")(*parts, chat_template=template)

    return build


def _idefics3():
    tokenizer = tiny.tokenizer(None, (*SPECIAL[:2], "<image>", "<fake_token_around_image>", "<global-img>"))
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    config = hf.Idefics3Config(text_config=TEXT | {"model_type": "llama"}, vision_config=VIT, image_token_id=2)
    config.pad_token_id = 1
    return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=BLOCKS_ONLY)


def _llava():
    tokenizer = tiny.tokenizer(None, (*SPECIAL[:2], "<image>"), bos_token=SPECIAL[0], add_bos_token=True)
    config = hf.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"}, vision_config=VIT | {"model_type": "clip_vision_model"},
        image_token_index=2, image_seq_length=16,
    )  # fmt: skip
    images = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE)
    return config, hf.LlavaProcessor(images, tokenizer, 4, "default", PICTURES_FIRST, num_additional_image_tokens=1)


def _internvl():
    names = {"context_image_token": "<IMG>", "start_image_token": "<img>", "end_image_token": "</img>"}
    names["video_token"] = "<video>"
    tokenizer = tiny.tokenizer(None, (*SPECIAL[:2], *names.values()), extra_special_tokens=names)
    config = hf.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen2"}, vision_config=VIT, image_token_id=2, image_seq_length=4
    )
    images, clips = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=2), hf.InternVLVideoProcessor(size=SQUARE)
    return config, hf.InternVLProcessor(images, tokenizer, clips, 4, chatml("<IMG>\n", "<video>\n"))


def _gemma3():
    names = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = tiny.tokenizer(None, (*SPECIAL[:2], *names.values()), extra_special_tokens=names)
    config = hf.Gemma3Config(
        text_config=TEXT | tiny.MIXED | {"head_dim": 8}, vision_config=VIT | {"vision_use_head": False},
        mm_tokens_per_image=4, image_token_index=2, boi_token_index=3, eoi_token_index=4,
    )  # fmt: skip
    return config, hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=SQUARE), tokenizer, chatml("<boi>", ""), 4)


def _gemma4(name, text, with_audio=False):
    def build():
        names = {f"{kind}_token": f"<{kind}>" for kind in ("boi", "eoi", "audio", "boa", "eoa")}
        names = {"image_token": "<soft>", "video_token": "<|video|>"} | names
        tokenizer = tiny.tokenizer(None, (*SPECIAL[:2], *names.values()), extra_special_tokens=names)
        patches = {"patch_size": 4, "pooling_kernel_size": 2}
        tower = VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 300}
        embedder = {"mm_embed_dim": 16, "mm_posemb_size": 128, "output_proj_dims": 16}
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
        config = getattr(hf, f"{name}Config")(
            text_config=TEXT | text, vision_config=(tower if name == "Gemma4" else embedder) | patches,
            audio_config=audio if with_audio else None, image_token_id=2, video_token_id=3, audio_token_id=6,
        )  # fmt: skip
        images, clips = (getattr(hf, f"{name}{kind}Processor") for kind in ("Image", "Video"))
        sounds = getattr(hf, f"{name}AudioFeatureExtractor")()
        parts = sounds, images(**patches, max_soft_tokens=70), tokenizer, clips(**patches, max_soft_tokens=70)
        return config, getattr(hf, f"{name}Processor")(*parts, chatml("<soft>", "<|video|>"))

    return build


def _llama4():
    special = ("patch", "image", "image_start", "image_end", "tile_x_separator", "tile_y_separator")
    tokenizer = tiny.tokenizer(None, (*SPECIAL[:2], *(f"<|{name}|>" for name in special)))
    widths = {"intermediate_size": 64, "vision_output_dim": 24, "projector_input_dim": 24, "projector_output_dim": 24}
    config = hf.Llama4Config(text_config=TEXT | tiny.LLAMA4, vision_config=VIT | widths, image_token_index=2)
    images = hf.Llama4ImageProcessor(size=SQUARE, max_patches=2)
    return config, hf.Llama4Processor(images, tokenizer, patch_size=4, chat_template=chatml("<|image|>", ""))


def _glm4v():
    special = ("image", "video", "begin_of_image", "end_of_image", "begin_of_video", "end_of_video")
    tokenizer = tiny.tokenizer(None, (*SPECIAL[:2], *(f"<|{name}|>" for name in special)))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = hf.Glm4vConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=VIT | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}, image_token_id=2, video_token_id=3,
        image_start_token_id=4, image_end_token_id=5, video_start_token_id=6, video_end_token_id=7,
    )  # fmt: skip
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    template = chatml(*(f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")))
    return config, hf.Glm4vProcessor(
        hf.Glm4vImageProcessor(**sizes), tokenizer, hf.Glm4vVideoProcessor(**sizes), template
    )


def _mistral3():
    tokenizer = tiny.tokenizer(None, (*SPECIAL[:2], "[IMG]", "[IMG_BREAK]", "[IMG_END]"))
    config = hf.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral", "head_dim": 8, "sliding_window": None},
        vision_config=VIT | {"model_type": "pixtral", "image_size": 32, "head_dim": 8}, image_token_index=2,
    )  # fmt: skip
    images = hf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
    return config, hf.PixtralProcessor(images, tokenizer, 4, 2, chatml("[IMG]", ""))


QWEN3 = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32, "num_position_embeddings": 16}
HYBRID = tiny.DELTA_NET | {"head_dim": 32}
DEEPSTACK = QWEN3 | {"deepstack_visual_indexes": [0]}
GEMMA4_LARGE = tiny.GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "qwen2_vl": _qwen("Qwen2VL", {"embed_dim": 16, "hidden_size": 32}),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VL",
        {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32, "window_size": 16}
        | {"fullatt_block_indexes": [1], "tokens_per_second": 4},
    ),
    "qwen3_vl": _qwen("Qwen3VL", DEEPSTACK, {"head_dim": 8}, hf.Qwen3VLVideoProcessor),
    "qwen3_vl_moe": _qwen("Qwen3VLMoe", DEEPSTACK, tiny.EXPERTS | {"head_dim": 8}, hf.Qwen3VLVideoProcessor, "Qwen3VL"),
    "qwen3_5_moe": _qwen("Qwen3_5Moe", QWEN3, HYBRID | tiny.SHARED_EXPERT, hf.Qwen3VLVideoProcessor, "Qwen3VL"),
    "qwen3_5": _qwen("Qwen3_5", QWEN3, HYBRID, hf.Qwen3VLVideoProcessor, "Qwen3VL"),
    "idefics3": _idefics3,
    "llava": _llava,
    "internvl": _internvl,
    "gemma3": _gemma3,
    "gemma4_e2b": _gemma4("Gemma4", tiny.GEMMA4_SMALL, with_audio=True),
    "gemma4_a4b": _gemma4(
        "Gemma4",
        GEMMA4_LARGE | GEMMA4_EXPERTS | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
    ),
    "gemma4_unified": _gemma4("Gemma4Unified", GEMMA4_LARGE),
    "llama4": _llama4,
    "glm4v": _glm4v,
    "mistral3": _mistral3,
}


def save(family, folder, wide=False):
    config, processor = FAMILIES[family]()
    if wide:
        output = "hidden_size" if family == "qwen2_vl" else "out_hidden_size"
        if family.startswith("qwen"):
            setattr(config.vision_config, output, 128)
        tiny.widened(config)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and ("connector" in name or "projector" in name):  # some start at or near zero
            torch.nn.init.normal_(parameter, std=0.2)
    tiny.lengthen_memory(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def noise(width, height, seed):
    return Image.fromarray(numpy.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=numpy.uint8))


def write_clip(path, frames, rate, codec="ffv1", pixels="bgr0"):
    """Without loss, by default."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate)
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, pixels
        stream.thread_count = 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame).reformat(format=pixels, threads=1)))
        container.mux(stream.encode())
    return str(path)


IMAGES = {"a.png": noise(16, 16, 1), "b.png": noise(16, 16, 2), "wide.png": noise(40, 24, 3)}
LONG = [noise(16, 16, 10 + index) for index in range(13)]  # at 4 a second; 6 are sampled
SHORT = {f"frame{index}.png": noise(24, 16, 30 + index) for index in range(4)}
# The first two differ in their images alone.
ROWS = [
    {"messages": tiny.chat("<image>how is the cat", "red"), "images": ["a.png"], "rejected_response": "blue no"},
    {"messages": tiny.chat("<image>how is the cat", "a dog"), "images": ["b.png"], "rejected_images": ["wide.png"]},
    {"messages": tiny.chat("why the tree", "one two three"), "rejected_response": "no"},
    {
        "messages": tiny.chat("on the mat<image>", "yes", "<image>under the tree", "a red cat sat"),
        "images": ["wide.png", "a.png"],
        "rejected_response": "the dog ran",
    },
    {"messages": tiny.chat("<video>how", "a cat ran"), "videos": ["long.mkv"], "rejected_response": "sat"},
    {
        "messages": tiny.chat("<video><image>why", "two"),
        "videos": [list(SHORT)],
        "images": ["b.png"],
        "rejected_response": "three no",
    },
]


def write_rows(folder, rows=ROWS):
    """Media lie beside the data file, away from the working folder."""
    folder.mkdir(exist_ok=True)
    for name, image in (IMAGES | SHORT).items():
        image.save(folder / name)
    write_clip(folder / "long.mkv", LONG, rate=4)
    return tiny.write_jsonl(folder / "rows.jsonl", rows)
