"""Loading trained models into an engine, one after another. Adapters on one base load it once."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from swiftrl.console import notice
from swiftrl.data.media.inputs import Prompt
from swiftrl.errors import require
from swiftrl.export.merging import is_quantised, load_merged
from swiftrl.inference.generate import Generator
from swiftrl.model.kernels import notice_missing_kernels
from swiftrl.model.load import causal_lm, grow_vocabulary, load_base, with_adapter
from swiftrl.model.oom import release_memory
from swiftrl.model.source import ModelSource, open_config
from swiftrl.model.tower import Tower
from swiftrl.options.options import Options
from swiftrl.packing.attention import has_varlen
from swiftrl.packing.long_probe import LongProbe
from swiftrl.packing.mode import ForwardMode
from swiftrl.packing.parity_check import select_mode
from swiftrl.rollout.sampler import Sampler
from swiftrl.rollout.vllm.client import identity
from swiftrl.rollout.vllm.colocated import Colocated
from swiftrl.rollout.vllm.weight_version import WeightVersion
from swiftrl.rollout.weights import Weights
from swiftrl.runs.clock import PhaseClock


class Engines:
    """A generator is valid until the next one is opened."""

    def __init__(self, shares_base: bool = False) -> None:
        self.shares_base = shares_base
        self._bases: dict[object, PreTrainedModel] = {}  # on the host, by dtype
        self._vllm: Colocated | None = None

    @classmethod
    def for_all(cls, models: Sequence[Options]) -> "Engines":
        if models[0].use_vllm:
            first, *others = (identity(open_config(options).config) for options in models)
            require(
                all(other == first for other in others),
                "vLLM compares only models of one architecture, size and RoPE scaling. Run `swiftrl infer` on each, "
                "and compare the two files.",
            )
        bases = {(each.model, each.model_revision, each.rope_scaling, each.max_model_len) for each in models}
        return cls(shares_base=len(bases) == 1)

    def open(self, options: Options, source: ModelSource, image: Prompt | None) -> Generator:
        if not options.use_vllm:
            release_memory()  # of the model before
            return Generator(options, source, self._built_in(options, source, image))
        # This copy stays in the host's memory, and vLLM has the GPUs to itself.
        weights, version = Weights(self._merged(options, source), None, False), WeightVersion(lambda: 0)
        if not self._vllm:
            self._vllm = Colocated(options, source, weights, version, lambda what: nullcontext(), PhaseClock())
        self._vllm.weights, self._vllm.weight_version = weights, version
        return Generator(options, source, self._vllm)

    def close(self) -> None:
        if self._vllm:
            self._vllm.close()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()

    def _merged(self, options: Options, source: ModelSource) -> PreTrainedModel:
        if not self.shares_base or is_quantised(options, source):
            return load_merged(options, source)
        if options.torch_dtype not in self._bases:
            plain = replace(source, config=copy.deepcopy(source.config), new_token_ids=())
            self._bases[options.torch_dtype] = load_base(replace(options, adapters=[]), plain)
        return load_merged(
            options, source, base=grow_vocabulary(_copied(self._bases[options.torch_dtype]), options, source)
        )

    def _built_in(self, options: Options, source: ModelSource, image: Prompt | None) -> Sampler:
        model: Any
        if (
            is_quantised(options, source) and len(options.adapters) <= 1
        ):  # merging would give up the memory that it saves
            model = causal_lm(with_adapter(load_base(options, source), options)).eval().requires_grad_(False)
        else:
            model = self._merged(options, source)
        if model.device.type != (device := "cpu" if options.use_cpu else "cuda"):
            model.to(device)
        if source.multimodal:
            Tower(model, set(), cache=True)
        notice_missing_kernels([model], model.device)
        wanted = ForwardMode(True, True, has_varlen(model.device, model.dtype), bool(image))
        mode, reason = select_mode(model, wanted, 1.0, image, LongProbe(model, gradients=False))
        sampler = Sampler(model, source.tokenizer, mode, cuda_graphs=options.sampler_cuda_graphs)
        if reason := sampler.self_check(image) or reason:
            notice(f"replies cannot share this model's prompts: {reason}. Falling back to the model's own cache.")
        return sampler


def _copied(base: PreTrainedModel) -> PreTrainedModel:
    """The copy shares the memory of the linear layers' weights, which merging replaces and never writes to."""
    layers = [each for each in base.modules() if type(each) is nn.Linear and each is not base.get_output_embeddings()]
    return copy.deepcopy(base, {id(layer.weight): nn.Parameter(layer.weight.data) for layer in layers})
