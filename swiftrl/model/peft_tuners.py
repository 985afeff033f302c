"""PEFT's tuners other than LoRA. Nothing here is particular to one of them."""

import copy
import re
import warnings
from dataclasses import fields

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from transformers import PreTrainedModel

from swiftrl.errors import UserError, first_line, require
from swiftrl.model.parts import is_linear, layers_in
from swiftrl.model.rounding import round_stochastically
from swiftrl.options.options import Options
from swiftrl.options.tuners import SWIFT_TUNER_DEFAULTS, UNMERGEABLE, peft_config_class


def peft_tuner_config(
    options: Options, skeleton: PreTrainedModel, task_type: str, targets: str | list[str], saved: list[str]
) -> PeftConfig:
    """A tuner that cannot be built or merged stops the run here, before the weights load."""
    name, config_class = options.tuner_type, peft_config_class(options.tuner_type)
    settings = SWIFT_TUNER_DEFAULTS.get(name, {}) | options.tuner_kwargs
    if "lora_rank" in options.given and "r" in {field.name for field in fields(config_class)}:
        settings = {"r": options.lora_rank} | settings
    if targets == "all-linear":
        head = skeleton.get_output_embeddings()
        layers = [path for path, layer in skeleton.named_modules() if is_linear(layer) and layer is not head]
        targets = sorted({path.rpartition(".")[2] for path in layers})
    # A pattern, since PEFT cannot load an IA3 adapter again whose targets are a list of whole names.
    targets = targets if isinstance(targets, str) else _pattern(targets)
    settings = {"task_type": task_type, "target_modules": targets, "modules_to_save": saved or None} | settings
    try:
        config = config_class(**settings)
        can_merge = _can_merge(skeleton, config)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"PEFT cannot set up {name}: {first_line(error)} Check --tuner_kwargs.") from None
    require(can_merge, f"--tuner_type {name} {UNMERGEABLE}")
    return config


@torch.no_grad()
def _can_merge(skeleton: PreTrainedModel, config: PeftConfig) -> bool:
    """Adapt a copy of the skeleton in which only the first layer has weights, and merge that layer."""
    model = copy.deepcopy(skeleton)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        first = layers_in(model)[0].to_empty(device="cpu").float()
        for weight in first.parameters():
            weight.normal_()
        names = [name for name, module in model.named_modules() if any(module is own for own in first.modules())]
        trial = copy.deepcopy(config)
        names = [name for name in names if check_target_module_exists(config, name)]
        if not names:
            return True
        trial.target_modules, trial.modules_to_save = _pattern(names), None
        try:
            tuner_layers(get_peft_model(model, trial))[0].merge()
        except NotImplementedError:
            return False
    return True


def _pattern(endings: list[str]) -> str:
    return rf"(.*\.)?({'|'.join(map(re.escape, endings))})"


def tuner_layers(model: torch.nn.Module) -> list[BaseTunerLayer]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


@torch.no_grad()
def merged_by_peft(adapted: PeftModel) -> PreTrainedModel:
    """Each layer is merged in float32 and rounded stochastically, as LoRA's are."""
    for name, layer in adapted.named_modules():
        if isinstance(layer, BaseTunerLayer):
            dtype = layer.get_base_layer().weight.dtype
            layer.float().merge()
            for weight in layer.get_base_layer().parameters():
                weight.data = round_stochastically(weight.data.float().contiguous(), dtype, name)
    with warnings.catch_warnings(action="ignore"):  # that the layers are merged already
        return adapted.merge_and_unload()
