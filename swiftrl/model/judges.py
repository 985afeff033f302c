"""Reward models, each with its own tokenizer and chat template."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from swiftrl.data.tools import for_template
from swiftrl.errors import require
from swiftrl.model.source import locate, opening
from swiftrl.options.options import Options


class JudgeTemplate:
    """What reward-model plugins use of ms-swift's Template."""

    def __init__(self, tokenizer: Any, context_size: int | None) -> None:
        self.tokenizer = tokenizer
        self.max_length = context_size

    def encode(self, row: dict[str, Any], **kwargs: Any) -> dict[str, list[int]]:
        ids = self.tokenizer.apply_chat_template(for_template(row["messages"]), return_dict=False)
        return {"input_ids": ids[-(self.max_length or len(ids)) :]}  # the reply is at the end

    def data_collator(self, rows: list[dict[str, list[int]]], **kwargs: Any) -> dict[str, Any]:
        return dict(self.tokenizer.pad(rows, padding_side="right", return_tensors="pt"))


class Judge:
    """It is checked when made, and its weights load later."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.label, self.options = name, Path(name).name, options
        with opening("--reward_model", name):
            self.path = locate(name, options)
            self.config = AutoConfig.from_pretrained(self.path, trust_remote_code=options.trust_remote_code)
            tokenizer = AutoTokenizer.from_pretrained(self.path, trust_remote_code=options.trust_remote_code)
        # A language model would be given a random head, and its scores would be noise.
        require(
            not any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in self.config.architectures or []),
            f"--reward_model {name} is a language model, with no reward head. Give a sequence classifier.",
        )
        require(tokenizer.chat_template, f"--reward_model {name} has no chat template. Save it with one.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if self.config.pad_token_id is None:
            self.config.pad_token_id = tokenizer.pad_token_id
        self.template = JudgeTemplate(tokenizer, getattr(self.config, "max_position_embeddings", None))

    def load(self, device: Any) -> Any:
        with opening("--reward_model", self.name):
            model = AutoModelForSequenceClassification.from_pretrained(
                self.path,
                config=self.config,
                dtype=self.options.torch_dtype,
                trust_remote_code=self.options.trust_remote_code,
            )
        return model.to(device).eval().requires_grad_(False)
