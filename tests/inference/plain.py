"""Checkpoints as plain transformers and PEFT run them."""

import torch
import transformers as hf
from peft import PeftModel

from tests import tiny, tiny_vision

IDS = torch.arange(20, 36)[None]


def load(folder, *adapters, **settings):
    is_vlm = hasattr(hf.AutoConfig.from_pretrained(folder), "vision_config")
    auto = hf.AutoModelForImageTextToText if is_vlm else hf.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, output_loading_info=True, **settings)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    for adapter in adapters[:-1]:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return (PeftModel.from_pretrained(model, adapters[-1]) if adapters else model).eval()


def inputs(folder, question, images=()):
    if not images:
        words = hf.AutoTokenizer.from_pretrained(folder)
        return words.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    processor = hf.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], images=list(images), do_resize=False, return_tensors="pt")


def about_an_image(folder, name="wide.png", text="why"):
    question = tiny.chat([{"type": "image"}, {"type": "text", "text": text}])
    return inputs(folder, question, [tiny_vision.IMAGES[name]])


@torch.no_grad()
def logits(model, given=None):
    return model(**(given or {"input_ids": IDS})).logits


def greedy(model, folder, given, tokens):
    words = hf.AutoTokenizer.from_pretrained(folder)
    banned = [[getattr(model.config, n)] for n in ("image_token_id", "video_token_id") if hasattr(model.config, n)]
    settings = {"do_sample": False, "eos_token_id": words.eos_token_id, "bad_words_ids": banned or None}
    ids = model.generate(**given, max_new_tokens=tokens, **settings)[0, given["input_ids"].size(1) :].tolist()
    return words.decode(ids[:-1] if ids[-1] == words.eos_token_id else ids)
