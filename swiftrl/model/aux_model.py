"""The auxiliary models: reference, teacher, reward models and critic. Each is checked before its weights load."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel, set_seed

from swiftrl.model.load import causal_lm, load_base, with_adapter
from swiftrl.model.parts import placeholder_ids
from swiftrl.model.score_head import add_score_head, has_score_head
from swiftrl.model.source import ModelSource, open_model
from swiftrl.model.tuner import new_adapter_config, skeleton
from swiftrl.options.options import Options
from swiftrl.options.stored import adapter_config, take_rope_scaling
from swiftrl.options.zero import zero_stage


def base_and_adapters(name: str, adapters: Sequence[str]) -> tuple[str, list[str]]:
    """Return the base model and its adapters. `name` may be an adapter's folder, which names its base."""
    if Path(name, "adapter_config.json").is_file() and not adapters:
        return adapter_config(name).get("base_model_name_or_path") or name, [name]
    return name, list(adapters)


def aux_options(name: str, adapters: Sequence[str], run: Options) -> Options:
    """Return the run's options as if `name` were its --model."""
    name, adapters = base_and_adapters(name, adapters)
    if name not in (run.model, run.ref_model):  # any other model keeps its own context
        run = replace(run, rope_scaling=None, max_model_len=None, given=run.given - {"rope_scaling", "max_model_len"})
    options = replace(
        run, model=name, adapters=adapters, model_revision=run.model_revision if name == run.model else None,
        chat_template=None, agent_template=None, enable_thinking=None, processor_kwargs={},
    )  # fmt: skip
    return take_rope_scaling(options)


@dataclass(frozen=True)
class AuxModel:
    flag: str
    options: Options
    source: ModelSource
    peft_config: LoraConfig | None = None

    @classmethod
    def open(
        cls, flag: str, name: str, adapters: Sequence[str], run: Options, needs_template: bool = False
    ) -> "AuxModel":
        options = aux_options(name, adapters, run)
        return cls(flag, options, open_model(options, needs_template, flag))

    @property
    def name(self) -> str:
        return next(iter(self.options.adapters), self.options.model)

    @property
    def has_score_head(self) -> bool:
        return has_score_head(self.options, self.source)

    def mismatch(self, policy: ModelSource, has_media: bool) -> str | None:
        """Return why this model cannot read the policy's token ids and media, or None if it can."""
        own, theirs = self.source.tokenizer.get_vocab(), policy.tokenizer.get_vocab()
        # Models of one family may append tokens of their own.
        alike = own.items() <= theirs.items() or theirs.items() <= own.items()
        sizes = [source.config.get_text_config().vocab_size for source in (self.source, policy)]
        if not alike or sizes[0] < min(max(theirs.values()) + 1, sizes[1]):
            return "has another vocabulary"
        kinds = {(config.model_type, *placeholder_ids(config)) for config in (self.source.config, policy.config)}
        return "has a different vision architecture" if has_media and len(kinds) > 1 else None

    def frozen(self, scores: bool = False) -> PreTrainedModel:
        options = replace(self.options, tuner_type="lora", quant_method=None, lora_dropout=0.0)
        model = load_base(options, self.source, self.flag, scores)
        model = add_score_head(model, options, self.source, spread=0.0) if scores else model
        return causal_lm(with_adapter(model, options, self._adapter_flag)).eval().requires_grad_(False)

    def shares_base(self, run: Options) -> bool:
        """Whether it can reuse the policy's base weights. They must not change in training, and must not be 8-bit."""
        # An 8-bit weight hands its scales to the first layer that runs it, and FSDP2 shards each model on its own.
        untouched = run.has_adapters and run.keeps_base and run.quant_bits != 8 and not run.fsdp
        return untouched and Path(self.options.model).resolve() == Path(run.model).resolve()

    def as_critic(self) -> "AuxModel":
        """Return a copy with the critic's LoRA config, if it gets new adapters. ZeRO-3 must not be set up yet."""
        options = replace(self.options, tuner_type="lora") if self.options.adapters else self.options
        config = new_adapter_config(options, self.source, skeleton(options, self.source), scores=True)
        return replace(self, options=options, peft_config=config)

    def critic(self, base: PreTrainedModel | None) -> PreTrainedModel:
        """Load the critic. Given `base`, it shares those weights, inside layers and adapters of its own."""
        options = self.options
        if base is None:
            model = load_base(options, self.source, self.flag, scores=True)
        else:
            model = copy.deepcopy(base, {id(tensor): tensor for tensor in (*base.parameters(), *base.buffers())})
        model = add_score_head(model, options, self.source, spread=0.0)
        if self.peft_config:
            set_seed(options.seed)
            return get_peft_model(model, self.peft_config, autocast_adapter_dtype=zero_stage(options) != 3)
        return with_adapter(model, options, self._adapter_flag)

    @property
    def _adapter_flag(self) -> str:
        return self.flag.replace("model", "adapters")
