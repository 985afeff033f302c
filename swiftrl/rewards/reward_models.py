"""Reward models, each with its own tokenizer, chat template and processor."""

import inspect
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerBase
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.modeling_utils import PreTrainedModel

from swiftrl.data.encode import Encoder, Example
from swiftrl.data.media.inputs import KEYWORD
from swiftrl.data.media.sources import with_found_paths
from swiftrl.data.media.tags import MARKS
from swiftrl.data.rows import MEDIA, SEEN, Row
from swiftrl.data.tools import for_template
from swiftrl.errors import require
from swiftrl.model.aux_model import AuxModel, base_and_adapters
from swiftrl.model.foreign import refuse_value_head
from swiftrl.model.kernels import NO_HUB_KERNELS
from swiftrl.model.load import causal_lm, require_loaded
from swiftrl.model.parts import placeholder_ids, run_backbone
from swiftrl.model.score_head import HEAD, last_tokens, stored_head
from swiftrl.model.source import ModelSource, locate, opening
from swiftrl.model.tower import DummyForward, Tower
from swiftrl.options.options import Options
from swiftrl.options.zero import zero_stage
from swiftrl.packing.media import padded_inputs

FLAG = "--reward_model"
BATCH_TOKENS = 4096
LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class RewardTemplate:
    """What reward-model plugins use of ms-swift's Template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, context_size: int | None) -> None:
        self.tokenizer = tokenizer
        self.max_length = context_size
        self.batch_tokens = 0  # the token budget of a padded batch; 0 means one row at a time

    def encode(self, row: dict[str, Any], **kwargs: object) -> Example:
        messages = for_template(row["messages"])
        ids = self.tokenizer.apply_chat_template(messages, tools=row.get("tools"), return_dict=False)
        return {"input_ids": ids[-(self.max_length or len(ids)) :]}  # the completion is at the end

    def data_collator(self, rows: list[Example], **kwargs: object) -> dict[str, Any]:
        ids = [{"input_ids": row["input_ids"]} for row in rows]
        return dict(self.tokenizer.pad(ids, padding_side="right", return_tensors="pt"))


class VlmTemplate(RewardTemplate):
    def __init__(self, source: ModelSource) -> None:
        from swiftrl.data.media.loader import MediaLoader  # it imports torchvision

        assert source.multimodal
        super().__init__(source.tokenizer, source.context_size)
        limit, multimodal = source.context_size, source.multimodal
        self.encoder = Encoder(source.tokenizer, source.template, "last_round", limit, "left", multimodal=multimodal)
        self.loader = MediaLoader(multimodal.processing, spares=[])
        tokens = source.tokenizer.convert_ids_to_tokens(placeholder_ids(source.config))
        self._tags = re.compile("|".join(map(re.escape, [*tokens, *(f"<{kind}>" for kind in MARKS)])))

    def encode(self, row: dict[str, Any], **kwargs: object) -> Example:
        *prompt, completion = row["messages"]
        text = self._tags.sub("", completion["content"])  # a completion has no media, whatever tags it holds
        messages = [*prompt, completion | {"content": text}]
        fields = {name: row[name] for name in (*SEEN, "objects", "tools") if row.get(name)}
        conversation = Row(row.get("dataset", ""), 0, {}, messages, fields=fields)
        return self.encoder.for_reward_model(with_found_paths(conversation))

    def data_collator(self, rows: list[Example], **kwargs: object) -> dict[str, Any]:
        return super().data_collator(rows) | {KEYWORD: [row["media"] for row in self.loader(rows)]}


class RewardModel:
    """A reward model. It is checked when it is constructed, and `load` loads its weights later."""

    def __init__(self, name: str, adapters: list[str], options: Options) -> None:
        self.name, self.label, self.options = name, Path(name).name, options
        self.base, self.adapters = base_and_adapters(name, adapters)
        self.probe: dict[str, Any] = {"input_ids": torch.zeros(1, 1, dtype=torch.long)}  # for a dummy forward pass
        refuse_value_head(replace(options, model=self.base, adapters=self.adapters))
        with opening(FLAG, self.base):
            self.path = locate(self.base, options)
            self.config = AutoConfig.from_pretrained(self.path, trust_remote_code=options.trust_remote_code)
            self.is_classifier = not any(kind.endswith(LANGUAGE_MODELS) for kind in self.config.architectures or [])
            # A language model would be given a random head, and its scores would be noise.
            require(
                self.is_classifier or any(stored_head(path) is not None for path in (*self.adapters, self.path)),
                f"{FLAG} {next(iter(self.adapters), name)} is a language model, with no reward head. Train one with "
                "--rlhf_type rm, or give a sequence classifier.",
            )
            folder = next((folder for folder in self.adapters if Path(folder, "tokenizer.json").is_file()), self.path)
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
        self.is_vlm = not self.is_classifier and hasattr(self.config, "vision_config")
        require(self.is_vlm or tokenizer.chat_template, f"{FLAG} {name} has no chat template. Save it with one.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if getattr(self.config.get_text_config(), "pad_token_id", None) is None:
            self.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        self.aux = None if self.is_classifier else AuxModel.open(FLAG, self.base, self.adapters, options, self.is_vlm)
        if self.aux and self.is_vlm:
            self.template: RewardTemplate = VlmTemplate(self.aux.source)
        else:
            self.template = RewardTemplate(tokenizer, getattr(self.config, "max_position_embeddings", None))
        # Otherwise the model might read a padded row's reward from its padding.
        pads_alike = self.config.get_text_config().pad_token_id == tokenizer.pad_token_id
        if self.aux or (pads_alike and not hasattr(self.config, "auto_map")):
            self.template.batch_tokens = BATCH_TOKENS

    def load(self, device: torch.device) -> PreTrainedModel:
        if not self.aux:
            return self._classifier().to(device).eval().requires_grad_(False)
        model = self.aux.frozen(scores=True).to(device)
        features = "mm_encoder_outputs" in inspect.signature(model.base_model.forward).parameters
        if (multimodal := self.aux.source.multimodal) and features:
            image = multimodal.probe(MEDIA if self.options.has_audio else ["videos"])
            assert image.media
            self.probe = {"input_ids": image.ids[None], KEYWORD: [image.media]}
            dummy = DummyForward.of(image.media, lambda trained: True) if zero_stage(self.options) == 3 else None
            Tower(model, set(), cache=True, dummy=dummy)
        model.forward = partial(_classify, model, features)
        return model

    def _classifier(self) -> PreTrainedModel:
        with opening(FLAG, self.name):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self.path,
                config=self.config,
                dtype=self.options.torch_dtype,
                trust_remote_code=self.options.trust_remote_code,
                output_loading_info=True,
                **NO_HUB_KERNELS,
            )
            brought = {HEAD for folder in self.adapters if stored_head(folder) is not None}
            require_loaded(FLAG, self.name, set(report["missing_keys"]) - brought)
            return causal_lm(PeftModel.from_pretrained(model, *self.adapters)) if self.adapters else model


def open_reward_models(options: Options) -> list[RewardModel]:
    adapters = options.reward_adapters
    return [RewardModel(name, adapters[index : index + 1], options) for index, name in enumerate(options.reward_model)]


def _classify(
    model: PreTrainedModel, features: bool, input_ids: Tensor, attention_mask: Tensor | None = None, **others: Any
) -> SequenceClassifierOutput:
    """Run a language model that has a `score` head as a sequence classifier."""
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    inputs = padded_inputs(model, others.get(KEYWORD, ()), mask, features)
    inputs |= {"input_ids": input_ids, "attention_mask": mask, "use_cache": False}
    states = run_backbone(model, partial(type(model).forward, model), **inputs).last_hidden_state
    last = last_tokens(input_ids, model.config.get_text_config().pad_token_id)
    return SequenceClassifierOutput(logits=model.score(states[torch.arange(len(states)), last]))
