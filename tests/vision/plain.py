"""The plain computation, with none of swiftrl: the processor on a whole conversation, full logits, and the formulas."""

import re

import torch
from transformers.video_utils import VideoMetadata

from tests.audio.models import CLIPS
from tests.tiny_vision import IMAGES, LONG, SHORT


def clip(value):
    indices, total, rate = ([0, 2, 5, 7, 10, 12], 13, 4.0) if value == "long.mkv" else ([0, 1, 2, 3], 4, 2.0)
    frames = [LONG[index] for index in indices] if value == "long.mkv" else list(SHORT.values())
    return frames, VideoMetadata(total, rate, frames_indices=indices)


def inputs(processor, messages, images, videos, prompt, audios=()):
    takes_video = hasattr(processor, "video_processor")
    images, videos, stills, clips, blocked = iter(images), iter(videos), [], [], []
    for message in messages:
        blocks = []
        for part in filter(None, re.split("(<image>|<video>|<audio>)", message["content"])):
            if part == "<image>":
                stills.append(IMAGES[next(images)])
            elif part == "<video>":
                clips.append(clip(next(videos)))
            blocks.append({"type": part[1:-1]} if part[0] == "<" else {"type": "text", "text": part})
        blocked.append({"role": message["role"], "content": blocks})
    assert takes_video or not clips
    text = processor.apply_chat_template(blocked, add_generation_prompt=prompt).rstrip("\n" * (not prompt))
    media = {"images": [stills]} if stills else {}
    if clips:
        media |= {"videos": [c[0] for c in clips], "video_metadata": [c[1] for c in clips], "do_sample_frames": False}
    if heard := audios[: sum(message["content"].count("<audio>") for message in messages)]:
        media |= {"audio": [CLIPS[name] for name in heard], "sampling_rate": 16000}
    if type(processor).__name__.startswith("Qwen") and takes_video:
        media["do_resize"] = False  # the test's sizes are multiples of a token's
    return dict(processor(text=[text], **media, return_tensors="pt"))


def frames_as_images(processor, messages, images, videos, prompt):
    """For a model that takes no video: each frame is one untiled image."""
    images, videos, items = iter(images), iter(videos), []
    for tag in re.findall("<image>|<video>", "".join(message["content"] for message in messages)):
        items.append([IMAGES[next(images)]] if tag == "<image>" else clip(next(videos))[0])
    blocked = [
        {
            "role": message["role"],
            "content": [
                {"type": "image"} if part[0] == "<" else {"type": "text", "text": part}
                for part in filter(None, re.split("(<image>|<video>)", message["content"]))
            ],
        }
        for message in messages
    ]
    text = processor.apply_chat_template(blocked, add_generation_prompt=prompt).rstrip("\n" * (not prompt))
    first, *rest = text.split(processor.image_token)
    tiling = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
    parts = [
        processor(
            text=[first * (not place) + processor.image_token * len(item) + after],
            images=[item],
            **(tiling if len(item) > 1 else {}),
            add_special_tokens=not place,
            return_tensors="pt",
        )
        for place, (item, after) in enumerate(zip(items, rest, strict=True))
    ]
    # Idefics3 keeps a row's tiles on the second axis.
    along_first = {"pixel_values"} if parts[0]["pixel_values"].ndim == 4 else set()
    return {name: torch.cat([part[name] for part in parts], int(name not in along_first)) for name in parts[0]}


def encode(processor, row, messages, images=None, prompt=False):
    if "audios" in row or hasattr(processor, "audio_bos_token"):
        return inputs(processor, messages, row.get("images", []), row.get("videos", []), prompt, row.get("audios", []))
    if not hasattr(processor, "image_processor"):  # a text model's tokenizer
        text = processor.apply_chat_template(messages, add_generation_prompt=prompt, tokenize=False)
        return dict(processor([text if prompt else text.rstrip("\n")], return_tensors="pt"))
    videos = row.get("videos", [])
    way = frames_as_images if videos and not hasattr(processor, "video_processor") else inputs
    return way(processor, messages, images or row.get("images", []), videos, prompt)


def log_probs(model, encoded, start, completion=(), temperature=1.0):
    """Of the tokens from `start` on, once `completion` is appended."""
    encoded = dict(encoded)
    for name, fill in (("input_ids", completion), ("attention_mask", [1] * len(completion))):
        encoded[name] = torch.cat([encoded[name], torch.tensor([fill], dtype=torch.long)], dim=1)
    for name in {"mm_token_type_ids", "token_type_ids"} & encoded.keys():
        encoded[name] = torch.nn.functional.pad(encoded[name], (0, len(completion)))
    if "pixel_values" in encoded:  # Llama 4's processor gives bfloat16
        encoded["pixel_values"] = encoded["pixel_values"].to(model.dtype)
    scores = (model(**encoded, use_cache=False).logits[0, start - 1 : -1] / temperature).log_softmax(dim=-1)
    return scores.gather(1, encoded["input_ids"][0, start:, None])[:, 0]


def turn_log_probs(model, processor, row, messages, images=None):
    """Of the last turn."""
    start = encode(processor, row, messages[:-1], images, prompt=True)["input_ids"].size(1)
    whole = encode(processor, row, messages, images)
    before = encode(processor, row, messages[:-1], images, prompt=True)["input_ids"][0]
    # A header's last space joins the completion's first word.
    start -= int(whole["input_ids"][0, start - 1] != before[-1])
    return log_probs(model, whole, start)


def learnt_log_probs(policy, processor, rows):
    scores = []
    for row in rows:
        for end in range(2, len(row["messages"]) + 1, 2):
            scores.append(turn_log_probs(policy, processor, row, row["messages"][:end]))
    return torch.cat(scores)


def sft_loss(policy, reference, processor, rows):
    return -learnt_log_probs(policy, processor, rows).mean()


def dpo_loss(policy, reference, processor, rows):
    def reward(row, messages, images=None):
        with torch.no_grad():
            anchor = turn_log_probs(reference, processor, row, messages, images).sum()
        return 0.1 * (turn_log_probs(policy, processor, row, messages, images).sum() - anchor)

    margins = []
    for row in rows:
        *prompt, completion = row["messages"]
        rejected = [*prompt, completion | {"content": row.get("rejected_response", completion["content"])}]
        margins.append(reward(row, row["messages"]) - reward(row, rejected, row.get("rejected_images")))
    return -torch.nn.functional.logsigmoid(torch.stack(margins)).mean()


def grpo_loss(policy, reference, processor, rows, completions, rewards):
    losses = []
    for row, group, scores in zip(rows, completions, rewards, strict=True):
        prompt = encode(processor, row, row["messages"][:-1], prompt=True)
        start = prompt["input_ids"].size(1)
        for completion, advantage in zip(group, (scores - scores.mean()) / (scores.std() + 1e-4), strict=True):
            own = log_probs(policy, prompt, start, completion, 0.9)
            with torch.no_grad():
                anchor = log_probs(reference, prompt, start, completion, 0.9)
            kl = (anchor - own).exp() - (anchor - own) - 1
            losses.append((-(own - own.detach()).exp() * advantage + 0.04 * kl).mean())
    return torch.stack(losses).mean()
