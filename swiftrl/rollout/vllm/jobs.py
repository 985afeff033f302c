"""Serialises requests for vLLM, within a process or over HTTP, and converts them to its inputs and outputs.

Media travel as the tensors that the trainer's processor made, so the engine cannot resize or sample them otherwise.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.model.parts import placeholder_ids
from swiftrl.packing.media import positions
from swiftrl.rollout.engine import Completion, Request, Sampling

ADAPTER = {"lora_name": "policy", "lora_int_id": 1}
NEXT_POSITION = "swiftrl_next_position"  # a per-image or per-video input: the trainer's position id after it


@dataclass(frozen=True)
class MediaInput:
    key: int
    modality: str
    places: list[int]  # the indices of its placeholder tokens in the prompt
    inputs: dict[str, Tensor]
    next_position: int | None = None  # under M-RoPE


@dataclass(frozen=True)
class VllmJob:
    ids: list[int]
    count: int
    max_tokens: int
    seed: int
    shown: list[MediaInput]

    @classmethod
    def of(cls, request: Request, model: PreTrainedModel) -> "VllmJob":
        placeholders = placeholder_ids(model.config)
        indices = (index for index, token in enumerate(request.prompt_ids) if token in placeholders)
        media = []
        if request.media:
            for item in request.media.items:
                own = [next(indices) for _ in range(item.placeholders)]
                after = positions(model, [request.media], torch.tensor([[own[-1] + 1]]))
                next_position = int(after.max()) if after.ndim > 2 else None
                media.append(MediaInput(item.key, item.modality, own, item.inputs, next_position))
        return cls(list(request.prompt_ids), request.count, request.max_tokens, request.seed, media)

    def continues(self, other: "VllmJob") -> bool:
        """Whether these are two parts of one group, from neighbouring ranks."""
        same_media = [item.key for item in self.shown] == [item.key for item in other.shown]
        return same_media and (self.ids, self.seed) == (other.ids, other.seed + other.count)


def joined(jobs: Sequence[VllmJob]) -> list[VllmJob]:
    whole: list[VllmJob] = []
    for job in jobs:
        if whole and job.continues(whole[-1]):
            whole[-1] = replace(whole[-1], count=whole[-1].count + job.count)
        else:
            whole.append(job)
    return whole


def to_bytes(jobs: Sequence[VllmJob], sampling: Sampling) -> bytes:
    """Serialise as safetensors, with the other fields as JSON in one tensor, so that the server unpickles nothing."""
    tensors = {
        f"{item.key}/{name}": value.contiguous().clone()
        for job in jobs
        for item in job.shown
        for name, value in item.inputs.items()
    }
    plain = [vars(job) | {"shown": [vars(item) | {"inputs": list(item.inputs)} for item in job.shown]} for job in jobs]
    text = json.dumps({"jobs": plain, "sampling": vars(sampling)})
    return save(tensors | {"json": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)})


def from_bytes(content: bytes) -> tuple[list[VllmJob], Sampling]:
    tensors = load(content)
    plain = json.loads(tensors["json"].numpy().tobytes())

    def shown(item: dict[str, Any]) -> MediaInput:
        return replace(MediaInput(**item), inputs={name: tensors[f"{item['key']}/{name}"] for name in item["inputs"]})

    jobs = [VllmJob(**job | {"shown": list(map(shown, job["shown"]))}) for job in plain["jobs"]]
    return jobs, Sampling(**plain["sampling"])


def parameters(job: VllmJob, sampling: Sampling, streams: bool = False) -> Any:
    """Build vLLM's SamplingParams. The worker applies the temperature. Completion i gets the seed `seed + i`."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    return SamplingParams(
        n=job.count,
        seed=job.seed,
        max_tokens=job.max_tokens,
        temperature=1.0 if sampling.temperature else 0.0,
        top_k=max(0, sampling.top_k),
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=dict.fromkeys(sampling.banned_ids, -1e9) or None,
        ignore_eos=True,  # the trainer's stop ids decide, not those of vLLM's tokenizer
        stop_token_ids=list(sampling.stop_ids),
        stop=list(sampling.stop_words),
        detokenize=bool(sampling.stop_words),
        skip_special_tokens=False,
        logprobs=0,
        output_kind=RequestOutputKind.CUMULATIVE if streams else RequestOutputKind.FINAL_ONLY,
    )


def engine_input(job: VllmJob, renderer: Any) -> Any:
    from vllm.inputs import mm_input, tokens_input
    from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

    if not job.shown:
        return tokens_input(job.ids)
    items: dict[str, list[Any]] = {}
    hashes: dict[str, list[str]] = {}
    ranges: dict[str, list[Any]] = {}
    for item in job.shown:
        inputs = _with_counts(item, job.ids[item.places[0]])
        fields = dict(renderer.get_mm_processor()._get_mm_fields_config(inputs, {}))
        if item.next_position is not None:
            inputs[NEXT_POSITION] = torch.tensor([item.next_position])
            fields[NEXT_POSITION] = MultiModalFieldConfig.batched(item.modality, keep_on_cpu=True)
        # Qwen3-VL looks for a video's frames from its first marker on.
        early = item.modality == "video" and renderer.model_config.hf_config.model_type.startswith("qwen3")
        first, length = item.places[0] - early, item.places[-1] - item.places[0] + early + 1
        mask = torch.isin(torch.arange(first, first + length), torch.tensor(item.places))
        converted = MultiModalKwargsItems.from_hf_inputs(inputs, fields)
        items.setdefault(item.modality, []).append(converted[item.modality][0])
        hashes.setdefault(item.modality, []).append(str(item.key))
        ranges.setdefault(item.modality, []).append(PlaceholderRange(first, length, None if mask.all() else mask))
    return mm_input(job.ids, MultiModalKwargsItems(items), hashes, ranges)


def adapter_request(path: str = "(loaded)") -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest(**ADAPTER, lora_path=path)


def completions(output: Any) -> list[Completion]:
    return [
        Completion(
            list(completion.token_ids),
            [scores[token].logprob for token, scores in zip(completion.token_ids, completion.logprobs, strict=True)],
            completion.finish_reason == "length",
        )
        for completion in sorted(output.outputs, key=lambda completion: completion.index)
    ]


def _with_counts(item: MediaInput, placeholder: int) -> dict[str, Tensor]:
    """Add the inputs that vLLM's own processors would add to transformers' output. A model ignores unknown ones."""
    inputs = dict(item.inputs)
    if "pixel_attention_mask" in inputs:  # Idefics3's tiles come as a batch of one row
        inputs = {name: value[0] for name, value in inputs.items()}
    if "pixel_values" not in inputs:
        return inputs
    tiles = torch.tensor([len(inputs["pixel_values"])])
    return {"num_patches": tiles, "image_num_patches": tiles, "image_token_id": torch.tensor(placeholder), **inputs}
