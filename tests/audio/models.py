"""Tiny audio-language models and processors of real transformers classes, and rows for them."""

import wave

import numpy
import torch
import transformers as hf

from tests import tiny, tiny_vision

RATE = 16000
OMNI_TOKENS = {
    "image_token": "<|IMAGE|>", "video_token": "<|VIDEO|>", "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>", "audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
}  # fmt: skip
TOWER = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
TOWER |= {"initializer_range": 0.2}
AUDIO = "<|audio_bos|><|AUDIO|><|audio_eos|>"


def template(audio, image="", video=""):
    return tiny_vision.chatml(image, video).replace(
        "{% else %}{{ c.text", f"{{% elif c.type == 'audio' %}}{audio}{{% else %}}{{{{ c.text"
    )


def tokenizer():
    return tiny.tokenizer(None, (*tiny_vision.SPECIAL[:2], *OMNI_TOKENS.values()), extra_special_tokens=OMNI_TOKENS)


def qwen2_audio():
    """Its tower takes a fixed length, which here is 2 seconds."""
    tower = TOWER | {"max_source_positions": 100}
    text = tiny_vision.TEXT | {"model_type": "qwen2"}
    config = hf.Qwen2AudioConfig(audio_config=tower, text_config=text, audio_token_index=6)
    extractor = hf.WhisperFeatureExtractor(feature_size=128, chunk_length=2)
    return (
        hf.Qwen2AudioForConditionalGeneration,
        config,
        hf.Qwen2AudioProcessor(extractor, tokenizer(), template(AUDIO)),
    )


def omni(name, vision, text):
    def build():
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        ids = {"image_token_id": 2, "video_token_id": 3, "vision_start_token_id": 4, "audio_token_id": 6}
        thinker = ids | {
            "audio_start_token_id": 7,
            "audio_config": TOWER | {"output_dim": 32, "downsample_hidden_size": 8},
            "vision_config": {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2} | vision,
            "text_config": tiny_vision.TEXT | {"rope_parameters": rope} | text,
        }
        config = getattr(hf, f"{name}Config")(thinker_config=thinker, enable_audio_output=False)
        around = "<|vision_bos|><|{}|><|vision_eos|>"
        processor = getattr(hf, f"{name}Processor")(
            hf.Qwen2VLImageProcessor(patch_size=4), hf.Qwen2VLVideoProcessor(patch_size=4),
            hf.WhisperFeatureExtractor(feature_size=128, chunk_length=3), tokenizer(),
            template(AUDIO, around.format("IMAGE"), around.format("VIDEO")),
        )  # fmt: skip
        return getattr(hf, f"{name}ForConditionalGeneration"), config, processor

    return build


def gemma4():
    config, processor = tiny_vision.FAMILIES["gemma4_e2b"]()
    processor.chat_template = template("<audio>", "<soft>", "<|video|>")
    return hf.Gemma4ForConditionalGeneration, config, processor


VISION = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
FAMILIES = {
    "qwen2_audio": qwen2_audio,
    "qwen2_5_omni": omni("Qwen2_5Omni", VISION | {"window_size": 16, "fullatt_block_indexes": [1]}, {}),
    "qwen3_omni": omni(
        "Qwen3OmniMoe",
        VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        tiny.EXPERTS | {"head_dim": 8},
    ),
    "gemma4": gemma4,
}


def save(family, folder):
    model_class, config, processor = FAMILIES[family]()
    torch.manual_seed(0)
    model = model_class(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and any(part in name for part in ("projector", "embed_audio", "experts", "gate.")):
            torch.nn.init.normal_(parameter, std=0.2)
    for name, bound in model.named_buffers():  # Gemma's audio layers clip, and start with infinite bounds
        if name.endswith(("put_min", "put_max")):
            bound.clamp_(-5, 5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if "2_5" in family:  # the voices, without which transformers does not load the whole model
        torch.save({}, folder / "spk_dict.pt")
    return str(folder)


def tone(seconds, pitch, rate=RATE):
    """As 16-bit audio holds it."""
    times = numpy.arange(int(seconds * rate)) / rate
    noise = numpy.random.default_rng(pitch).normal(size=len(times))
    return ((0.4 * numpy.sin(2 * numpy.pi * pitch * times) + 0.02 * noise) * 32768).round().astype("float32") / 32768


def write_wave(path, samples, rate=RATE):
    """`samples` is [time], or [time, channels]."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.ndim, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32768).astype("<i2").tobytes())
    return path


CLIPS = {"low.wav": tone(0.5, 200), "high.wav": tone(0.5, 3000), "long.wav": tone(1.3, 700)}
# The first two differ in their clips alone.
HEARD = [
    {"messages": tiny.chat("<audio>how is the cat", "red"), "audios": ["low.wav"], "rejected_response": "blue no"},
    {"messages": tiny.chat("<audio>how is the cat", "a dog"), "audios": ["high.wav"], "rejected_response": "no"},
    {"messages": tiny.chat("why the tree", "one two three"), "rejected_response": "no"},
    {
        "messages": tiny.chat("on the mat<audio>", "yes", "<audio>under the tree", "a red cat sat"),
        "audios": ["long.wav", "low.wav"],
        "rejected_response": "the dog ran",
    },
]
SEEN = [
    {"messages": tiny.chat("<image>how", "a cat ran"), "images": ["wide.png"], "rejected_response": "sat"},
    {
        "messages": tiny.chat("<image><audio>why", "two"),
        "audios": ["high.wav"],
        "images": ["b.png"],
        "rejected_response": "three no",
    },
]


def rows_for(family):
    if family == "qwen3_omni":  # in transformers its features of a clip depend on the other clips in the call
        return [*HEARD[:3], HEARD[0] | {"audios": ["long.wav"]}, *SEEN]
    return HEARD if family == "qwen2_audio" else [*HEARD, *SEEN]


def write_rows(folder, rows):
    data = tiny_vision.write_rows(folder, rows)
    for name, samples in CLIPS.items():
        write_wave(folder / name, samples)
    return data
