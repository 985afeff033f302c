"""Opens a model's config, tokenizer and chat template, so that mistakes show before its weights load."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import transformers
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedTokenizerBase,
)

from swiftrl.console import notice
from swiftrl.data.chat import ChatTemplate
from swiftrl.data.encode import UNLIMITED
from swiftrl.data.rows import BadRow
from swiftrl.data.task_encode import takes_documents
from swiftrl.data.tools import check_agent_template
from swiftrl.errors import UserError, first_line, require
from swiftrl.hubs import WEIGHTS, download
from swiftrl.model import foreign
from swiftrl.model.families import is_mxfp4, is_thinker
from swiftrl.model.parts import audio_token_id, placeholder_ids
from swiftrl.model.processor import open_processor
from swiftrl.model.rope import apply_rope_scaling
from swiftrl.model.task_model import is_encoder
from swiftrl.options.options import Options

if TYPE_CHECKING:
    from swiftrl.data.media.multimodal import MultimodalEncoder

SPECIAL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<(?:start|end)_of_turn>")


@dataclass(frozen=True)
class ModelSource:
    path: str  # what transformers opens
    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    template: ChatTemplate | None
    stop_ids: list[int]
    multimodal: "MultimodalEncoder | None" = None  # None for a text-only model
    new_token_ids: tuple[int, ...] = ()  # those that this run adds to the vocabulary
    max_model_len: int | None = None
    task: str = "causal_lm"

    @property
    def is_encoder(self) -> bool:
        """Whether it is a BERT-like model that trains for a --task_type."""
        return self.task != "causal_lm" and is_encoder(self.config)

    @property
    def is_vlm(self) -> bool:
        """Whether it takes images or audio."""
        return hasattr(self.config, "vision_config") or bool(audio_token_id(self.config) or self.multimodal)

    @property
    def auto_class(self) -> Any:
        if self.is_encoder:
            return AutoModel if self.task == "embedding" else AutoModelForSequenceClassification
        if self.is_vlm and not hasattr(self.config, "vision_config"):
            return AutoModelForMultimodalLM
        return AutoModelForImageTextToText if self.is_vlm else AutoModelForCausalLM

    def readable(self, ids: list[int]) -> str:
        """Decode `ids`, collapsing each run of image or video placeholders to one."""
        placeholders = placeholder_ids(self.config)
        kept = [token for before, token in pairwise([None, *ids]) if token != before or token not in placeholders]
        return str(self.tokenizer.decode(kept))

    @property
    def quantisation(self) -> object:
        """The config of the stored weights' quantisation, if they keep it when they are loaded."""
        return None if is_mxfp4(self.config) else getattr(self.config, "quantization_config", None)

    @property
    def is_mergeable(self) -> bool:
        """Whether LoRA can be merged into the weights: they are unquantised, or quantised by bitsandbytes."""
        return not self.quantisation or "bitsandbytes" in str(self.quantisation)

    @property
    def context_size(self) -> int:
        own = getattr(self.config.get_text_config(), "max_position_embeddings", None) or UNLIMITED
        if self.is_encoder and self.tokenizer:  # RoBERTa's first two positions are not for tokens
            own = min(own, self.tokenizer.model_max_length)
        return min(own, self.max_model_len or own)


def hub_arguments(options: Options) -> dict[str, Any]:
    return {"revision": options.model_revision, "trust_remote_code": options.trust_remote_code}


@contextmanager
def opening(flag: str, name: str) -> Iterator[None]:
    """Turn a failure to open a model into a UserError that says what to fix."""
    if name.startswith(("/", ".", "~")) and not Path(name).expanduser().exists():
        raise UserError(f"{flag} {name} does not exist. Check the path.")
    try:
        yield
    except SafetensorError as error:
        raise UserError(f"{flag} {name} has damaged weights ({first_line(error)}). Get a new copy.") from None
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"{name} has its own Python code. To run it, add --trust_remote_code true.") from None
        raise UserError(
            f"{flag} {name} cannot be opened. Check the folder or the hub id, and your access to it. "
            "If it is a ModelScope id, add --use_hf false.\n"
            f"  {first_line(error)}"
        ) from None


def locate(name: str, options: Options, revision: str | None = None) -> str:
    """Return the folder or Hugging Face id that transformers opens. A ModelScope model is downloaded first."""
    site, _, bare = name.rpartition("::")
    if Path(name).expanduser().exists() or site == "hf" or (options.use_hf and site != "ms"):
        return os.path.expanduser(bare)
    return download(bare, False, revision, without=() if options.needs_weights else WEIGHTS)


def open_config(options: Options, flag: str = "--model", scores: bool = False) -> ModelSource:
    """Open only the model's config. With `scores`, it need not be a causal language model."""
    if Path(options.model, "adapter_config.json").is_file():
        fix = "Pass it as --adapters." if flag == "--model" else "Give the model that it was trained on."
        raise UserError(f"{flag} {options.model} holds a LoRA adapter. {fix}")
    with opening(flag, options.model):
        path = locate(options.model, options, options.model_revision)
        config = AutoConfig.from_pretrained(path, **hub_arguments(options))
    config = _thinker_of(options.model, config)
    if is_mxfp4(config):
        config.quantization_config["dequantize"] = True
    foreign.refuse_value_head(options)
    apply_rope_scaling(options, config)
    source = ModelSource(path, config, None, None, [], max_model_len=options.context_cap, task=options.task_type)
    if not (scores or source.is_encoder):
        _is_vlm(options.model, config)
    return source


def open_model(options: Options, needs_template: bool, flag: str = "--model") -> ModelSource:
    _hide_library_bars()
    bare = open_config(options, flag)
    path, config, is_vlm = bare.path, bare.config, not bare.is_encoder and _is_vlm(options.model, bare.config)
    with opening(flag, options.model):
        # A checkpoint's own tokenizer has the template and any tokens that its adapter was trained with.
        needed = "processor_config.json" if is_vlm else "tokenizer.json"
        folder = next((folder for folder in reversed(options.adapters) if Path(folder, needed).is_file()), path)
        if is_vlm:
            processor = open_processor(folder, options.processor_kwargs, hub_arguments(options))
        tokenizer = processor.tokenizer if is_vlm else AutoTokenizer.from_pretrained(folder, **hub_arguments(options))
    has_end = tokenizer.eos_token is not None or bare.is_encoder
    if not tokenizer.is_fast or not has_end or not tokenizer("a", add_special_tokens=False).input_ids:
        raise UserError(f"{options.model} has no usable tokenizer. It needs a tokenizer.json with an end token.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if bare.is_encoder:
        return replace(bare, tokenizer=tokenizer)
    new_tokens = _listed_tokens(options.new_special_tokens)
    known = len(tokenizer)
    if options.chat_template:
        tokenizer.chat_template, its_tokens = _borrowed_template(options.chat_template)
        vocabulary = tokenizer.get_vocab()
        new_tokens += _tokens_for_template(options, [token for token in its_tokens if token not in vocabulary])
    tokenizer.add_tokens(new_tokens, special_tokens=True)
    stop_ids = _declared_stop_ids(generation_config(path, options.model_revision, config), tokenizer)
    multimodal = None
    if is_vlm:
        from swiftrl.data.media.multimodal import MultimodalEncoder  # it imports torchvision

        processor.chat_template = tokenizer.chat_template  # so that checkpoints save this template
        multimodal = MultimodalEncoder(options, processor, config.model_type, placeholder_ids(config))
    if options.has_task:
        needs_template = _task_uses_template(options, tokenizer.chat_template, is_vlm)
    template = _chat_template(options, tokenizer, stop_ids, multimodal) if needs_template else None
    if template and options.agent_template:
        check_agent_template(options.agent_template, template.source)
    if template:
        foreign.notice_template(options)
    stop_ids = template.stop_ids if template else stop_ids
    new_ids = tuple(range(known, len(tokenizer)))
    return replace(
        bare, tokenizer=tokenizer, template=template, stop_ids=stop_ids, multimodal=multimodal, new_token_ids=new_ids
    )


def _task_uses_template(options: Options, template: object, is_vlm: bool) -> bool:
    """A base model reads plain text, and so by default does an embedding that takes no images."""
    by_default = options.template_for_media and is_vlm
    return bool(template) and not takes_documents(template) and (options.use_chat_template or by_default)


def _hide_library_bars() -> None:
    datasets.disable_progress_bars()
    # Downloads keep their bars; loading and saving weights lose theirs.
    transformers.logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))


def settle_length(options: Options, source: ModelSource) -> tuple[Options, int]:
    """Fill in --max_length from the model's context. The number is the limit on a row's tokens."""
    context = source.context_size
    if options.max_length and options.max_length > context:
        notice(f"--max_length {options.max_length} is beyond the model's context; using {context}.")
    limit = min(options.max_length or context, context)
    return replace(options, max_length=None if limit == UNLIMITED else limit), limit


def settle_thinking(options: Options, template: ChatTemplate | None) -> Options:
    """Fill in the thinking flags that the template or the checkpoint decides."""
    if not template:
        return options
    if not template.has_thinking_switch:
        is_default = options.enable_thinking and options.dataset_dir  # `swiftrl train` passes LLaMA-Factory's default
        if "enable_thinking" in options.given and options.enable_thinking is not None and not is_default:
            notice("--enable_thinking: no effect, since this chat template has no such switch.")
    elif options.enable_thinking is None and options.template_decides_thinking:
        options = replace(options, enable_thinking=template.thinks_by_default)
    elif options.enable_thinking is None and options.trained_on_reasoning:
        options = replace(options, enable_thinking=True)
    if options.resume_from_checkpoint and options.template_decides_thinking and options.preserve_thinking is None:
        options = replace(options, preserve_thinking=template.keeps_earlier_reasoning)
    return options


def _tokens_for_template(options: Options, lacking: list[str]) -> list[str]:
    """Return the template's missing tokens to add. Split into subwords, its end token could not stop a completion."""
    if (start := options.resume_from_checkpoint) and Path(start).is_dir():  # its vocabulary stays as it was
        stored = AutoTokenizer.from_pretrained(start, **hub_arguments(options)).get_vocab()
        return [token for token in lacking if token in stored]
    if lacking and not (options.trains and options.method == "sft"):
        notice(
            f"the model has no tokens for {' '.join(lacking)} in --chat_template, so they are spelt out, and its own "
            "end token ends a completion. `swiftrl sft` with this template adds and trains them."
        )
        return []
    return lacking


def _is_vlm(name: str, config: PretrainedConfig) -> bool:
    """Whether this is a vision-language model. Stop if it is neither that nor a causal language model."""
    require(
        not is_encoder(config),
        f"{name} is a BERT-like model, which writes no text. Add --task_type seq_cls, embedding or reranker.",
    )
    remote = getattr(config, "auto_map", {})
    text = "AutoModelForCausalLM" in remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if text and not hasattr(config, "vision_config"):
        return False
    known = "AutoModelForImageTextToText" in remote or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    known = known or bool(audio_token_id(config) and type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING)
    if not known or config.is_encoder_decoder or not placeholder_ids(config):
        raise UserError(
            f"{name} is a {config.model_type} model. Give a causal language model, or a decoder-only image-text "
            "model in transformers' own format (such ids often end in -hf)."
        )
    return True


def _thinker_of(name: str, config: PretrainedConfig) -> PretrainedConfig:
    """Of an Omni model, only the part that reads media and writes text is loaded."""
    thinker = getattr(config, "thinker_config", config)
    require(
        not is_thinker(thinker) or type(thinker) in MODEL_MAPPING,
        f"{name} is an Omni model, which needs a newer transformers. Run `pip install --upgrade transformers`.",
    )
    thinker.dtype = thinker.dtype or config.dtype
    return thinker


def _listed_tokens(items: list[str]) -> list[str]:
    tokens = []
    for item in items:
        try:
            tokens += Path(item).read_text(encoding="utf-8-sig").split() if item.endswith(".txt") else [item]
        except (OSError, UnicodeError) as error:
            raise UserError(f"--new_special_tokens {item} cannot be read ({first_line(error)}). Check it.") from None
    return tokens


def _borrowed_template(name: str) -> tuple[str | dict[str, str], list[str]]:
    """Return the chat template of a Jinja file or of another model, and the special tokens that it writes."""
    with opening("--chat_template", name):
        if Path(name).is_file() or name.endswith((".jinja", ".j2")):
            text = Path(name).read_text(encoding="utf-8-sig")
            return text, list(dict.fromkeys(SPECIAL_TOKEN.findall(text)))
        donor = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not donor.chat_template:
        raise UserError(f"--chat_template {name} has no chat template either. Name an instruct model or a Jinja file.")
    added = sorted(donor.added_tokens_decoder.items())
    return donor.chat_template, [t.content for _, t in added if t.special and t.content in str(donor.chat_template)]


def generation_config(path: str, revision: str | None, config: PretrainedConfig) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(path, revision=revision)
    except OSError:
        return GenerationConfig.from_model_config(config)


def _declared_stop_ids(generation: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    declared = generation.eos_token_id
    return sorted({tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])} - {None})


def _chat_template(
    options: Options, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], multimodal: "MultimodalEncoder | None"
) -> ChatTemplate:
    if not tokenizer.chat_template:
        raise UserError(
            f"{options.model} has no chat template, and the data is conversations. Add --chat_template with a Jinja "
            "file or an instruct model's name, or --use_chat_template false."
        )
    now = datetime.fromisoformat(options.template_time) if options.template_time else None
    try:
        return ChatTemplate(tokenizer, stop_ids, multimodal.with_placeholders if multimodal else None, now)
    except (BadRow, ValueError) as error:
        raise UserError(
            f"the chat template cannot render a plain user and assistant exchange: {error}. "
            "Give another with --chat_template."
        ) from None
