"""A request in the form that travels to vLLM, within a process or over HTTP, and vLLM's inputs and outputs for it.

Media travel as the tensors that the trainer's processor made, so the engine cannot resize or sample them otherwise.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from swiftrl.model.parts import placeholder_ids
from swiftrl.packing.media import positions
from swiftrl.rollout.engine import Completion, Request, Sampling

ADAPTER = {"lora_name": "policy", "lora_int_id": 1}
NEXT_POSITION = "swiftrl_next_position"  # an input of each item: where the trainer puts the token after it


@dataclass(frozen=True)
class Shown:
    key: int
    modality: str
    places: list[int]  # of its placeholders in the prompt
    inputs: dict[str, Tensor]
    next_position: int | None = None  # under M-RoPE


@dataclass(frozen=True)
class Job:
    ids: list[int]
    count: int
    max_tokens: int
    seed: int
    shown: list[Shown]

    @classmethod
    def of(cls, request: Request, model: Any) -> "Job":
        placeholders, shown = placeholder_ids(model.config), []
        places = iter(place for place, token in enumerate(request.prompt_ids) if token in placeholders)
        for item in request.media.items if request.media else ():
            own = [next(places) for _ in range(item.placeholders)]
            after = positions(model, [request.media], torch.tensor([[own[-1] + 1]]))
            shown.append(Shown(item.key, item.modality, own, item.inputs, int(after.max()) if after.ndim > 2 else None))
        return cls(list(request.prompt_ids), request.count, request.max_tokens, request.seed, shown)

    def continues(self, other: "Job") -> bool:
        """Whether these are two parts of one group, from neighbouring ranks."""
        same_media = [item.key for item in self.shown] == [item.key for item in other.shown]
        return same_media and (self.ids, self.seed) == (other.ids, other.seed + other.count)


def joined(jobs: Sequence[Job]) -> list[Job]:
    whole: list[Job] = []
    for job in jobs:
        if whole and job.continues(whole[-1]):
            whole[-1] = replace(whole[-1], count=whole[-1].count + job.count)
        else:
            whole.append(job)
    return whole


def to_bytes(jobs: Sequence[Job], sampling: Sampling) -> bytes:
    """As safetensors, with all else as JSON in one of them. Nothing is unpickled on the far side."""
    tensors = {
        f"{item.key}/{name}": value.contiguous().clone()
        for job in jobs
        for item in job.shown
        for name, value in item.inputs.items()
    }
    plain = [vars(job) | {"shown": [vars(item) | {"inputs": list(item.inputs)} for item in job.shown]} for job in jobs]
    text = json.dumps({"jobs": plain, "sampling": vars(sampling)})
    return save(tensors | {"json": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)})


def from_bytes(content: bytes) -> tuple[list[Job], Sampling]:
    tensors = load(content)
    plain = json.loads(tensors["json"].numpy().tobytes())

    def shown(item: dict[str, Any]) -> Shown:
        return replace(Shown(**item), inputs={name: tensors[f"{item['key']}/{name}"] for name in item["inputs"]})

    jobs = [Job(**job | {"shown": list(map(shown, job["shown"]))}) for job in plain["jobs"]]
    return jobs, Sampling(**plain["sampling"])


def parameters(job: Job, sampling: Sampling, streams: bool = False) -> Any:
    """The worker divides logits by the temperature itself. vLLM gives completion i the seed `seed + i`."""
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


def engine_input(job: Job, renderer: Any) -> Any:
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
        # Qwen3-VL looks for a clip's frames from its first marker on.
        early = item.modality == "video" and renderer.model_config.hf_config.model_type.startswith("qwen3")
        first, length = item.places[0] - early, item.places[-1] - item.places[0] + early + 1
        mask = torch.isin(torch.arange(first, first + length), torch.tensor(item.places))
        items.setdefault(item.modality, []).append(
            MultiModalKwargsItems.from_hf_inputs(inputs, fields)[item.modality][0]
        )
        hashes.setdefault(item.modality, []).append(str(item.key))
        ranges.setdefault(item.modality, []).append(PlaceholderRange(first, length, None if mask.all() else mask))
    return mm_input(job.ids, MultiModalKwargsItems(items), hashes, ranges)


def adapter_request(path: str = "(loaded)") -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest(**ADAPTER, lora_path=path)


def completions(output: Any) -> list[Completion]:
    return [
        Completion(
            list(reply.token_ids),
            [scores[token].logprob for token, scores in zip(reply.token_ids, reply.logprobs, strict=True)],
            reply.finish_reason == "length",
        )
        for reply in sorted(output.outputs, key=lambda reply: reply.index)
    ]


def _with_counts(item: Shown, placeholder: int) -> dict[str, Tensor]:
    """What vLLM's own processors add to transformers' output. A model takes only the names that it knows."""
    inputs = dict(item.inputs)
    if "pixel_attention_mask" in inputs:  # Idefics3's tiles come as a batch of one row
        inputs = {name: value[0] for name, value in inputs.items()}
    if "pixel_values" not in inputs:
        return inputs
    tiles = torch.tensor([len(inputs["pixel_values"])])
    return {"num_patches": tiles, "image_num_patches": tiles, "image_token_id": torch.tensor(placeholder), **inputs}
