"""The models and rows of `make gpu-check`. All are made on the spot: random weights, and one token a character."""

import copy
import json
import random
import runpy
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from limit import group_flops

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{% if c.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ c.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
TEMPLATE_TOKENS = 19  # around one user message
PIXELS_A_TOKEN = 28  # on each side
GROUP = 8
TOY_TEXT = {
    "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "intermediate_size": 48, "vocab_size": 320, "layer_types": ["full_attention"] * 2,
}  # fmt: skip
TOY_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}


@dataclass(frozen=True)
class Scale:
    models: tuple[str, ...]
    steps: int  # the first is not timed
    batch: int  # --per_device_train_batch_size, for both tools
    step_rows: dict[str, int]  # rows, pairs or completions
    prompt: tuple[int, int]  # the least and the most tokens
    answer: tuple[int, int]
    completion: int
    image_side: int


FULL = Scale(
    ("Qwen2.5-0.5B", "Qwen2.5-7B", "Qwen2.5-VL-3B"),
    3,
    4,
    {"sft": 16, "dpo": 8, "grpo": 16},
    (100, 600),
    (50, 400),
    48,
    448,
)
TOY = Scale(("toy", "toy-VL"), 2, 4, {"sft": 4, "dpo": 4, "grpo": 8}, (8, 40), (4, 12), 4, 56)


def is_vlm(model: str) -> bool:
    return "VL" in model


def config_of(model: str) -> Any:
    published = runpy.run_path(str(Path(__file__).parent.parent / "plan" / "make_configs.py"))["CONFIGS"]
    config = copy.deepcopy(published.get(model) or published["Qwen2.5-VL-3B" if is_vlm(model) else "Qwen2.5-0.5B"])
    text = config.get_text_config()
    text.bos_token_id, text.eos_token_id, text.pad_token_id = None, 1, 1
    if is_vlm(model):
        config.update({"image_token_id": 2, "video_token_id": 3, "vision_start_token_id": 4, "vision_end_token_id": 5})
    if model not in published:
        text.update(TOY_TEXT)
        if is_vlm(model):
            text.rope_parameters["mrope_section"] = [2, 1, 1]
            config.vision_config.update(TOY_TOWER)
    return config


def write_model(model: str, folder: Path) -> None:
    import torch
    import transformers as hf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    config = config_of(model)
    known = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    # The other ids get words that only decoding produces, so that any sampled id has a text.
    words = [*known, *(f"w{number}" for number in range(config.get_text_config().vocab_size - len(known)))]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=SPECIAL[1], pad_token=SPECIAL[1], chat_template=TEMPLATE
    )
    if is_vlm(model):
        parts = hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
        hf.Qwen2_5_VLProcessor(*parts, chat_template=TEMPLATE).save_pretrained(folder)
    else:
        tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    built = auto_class(model).from_config  # on the GPU, which draws 7 billion numbers in a moment
    with torch.device("cuda"):
        weights = built(config, dtype=torch.bfloat16)
    weights.to("cpu").save_pretrained(folder)


def auto_class(model: str) -> Any:
    import transformers as hf

    return hf.AutoModelForImageTextToText if is_vlm(model) else hf.AutoModelForCausalLM


def lengths(scale: Scale, method: str) -> list[tuple[int, list[int]]]:
    """Each prompt of a step, with its answers. Every step has these lengths."""
    rng, count = random.Random(0), scale.step_rows[method]
    if method == "grpo":
        return [(rng.randint(*scale.prompt), [scale.completion] * GROUP) for _ in range(count // GROUP)]
    sides = 2 if method == "dpo" else 1
    return [(rng.randint(*scale.prompt), [rng.randint(*scale.answer) for _ in range(sides)]) for _ in range(count)]


def write_rows(scale: Scale, model: str, method: str, folder: Path) -> Path:
    from PIL import Image

    rng, rows = random.Random(1), []

    def text(tokens: int) -> str:
        return "".join(rng.choices(string.ascii_letters, k=tokens))

    for index, (prompt, answers) in enumerate(lengths(scale, method) * scale.steps):
        row: dict[str, Any] = {"messages": [{"role": "user", "content": "<image>" * is_vlm(model) + text(prompt)}]}
        if method != "grpo":
            row["messages"].append({"role": "assistant", "content": text(answers[0])})
        if method == "dpo":
            row["rejected_response"] = text(answers[1])
        if is_vlm(model):
            side, path = scale.image_side, folder / f"{method}-{index}.png"
            Image.frombytes("RGB", (side, side), rng.randbytes(3 * side**2)).save(path)
            row["images"] = [str(path)]
        rows.append(row)
    path = folder / f"{model}-{method}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def step_work(scale: Scale, model: str, method: str) -> tuple[int, float]:
    """A step's tokens, with the prompt counted for each answer; and the FLOPs that it needs, with each prompt once."""
    config, tokens, flops = config_of(model), 0, 0.0
    image = (scale.image_side // PIXELS_A_TOKEN) ** 2 if is_vlm(model) else 0
    for text, answers in lengths(scale, method):
        prompt = text + TEMPLATE_TOKENS + image
        tokens += sum(prompt + answer for answer in answers)
        flops += group_flops(config.get_text_config().to_dict(), method, prompt, answers)
        if image:  # four patches a token, through a frozen tower
            tower = config.vision_config
            flops += (
                2 * 4 * image * tower.depth * tower.hidden_size * (4 * tower.hidden_size + 3 * tower.intermediate_size)
            )
    return tokens, flops
