"""torch's Muon for the hidden matrices and its AdamW for all else, as one optimizer."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from swiftrl.errors import UserError, first_line
from swiftrl.model.load import causal_lm
from swiftrl.model.task_model import encoder_head_modules, is_encoder
from swiftrl.options.flag import BOOLEANS
from swiftrl.options.options import Options


class MuonWithAdamW(Optimizer):
    def __init__(self, muon: Optimizer, adamw: Optimizer) -> None:
        self.parts = muon, adamw
        groups = [group | {"part": number} for number, part in enumerate(self.parts) for group in part.param_groups]
        super().__init__(groups, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """The groups and the state are this optimizer's, since schedules and checkpoints read and replace those."""
        for number, part in enumerate(self.parts):
            part.param_groups = [group for group in self.param_groups if group["part"] == number]
            part.state = self.state
            part.step()


def muon_settings(options: Options) -> dict[str, Any]:
    """Updates have AdamW's size, as in Moonlight (Liu et al., 2025), so that one learning rate suits both."""
    settings = {"lr": options.learning_rate, "weight_decay": options.weight_decay, "adjust_lr_fn": "match_rms_adamw"}
    kinds = {"momentum": float, "ns_steps": int, "nesterov": lambda text: BOOLEANS[text.lower()], "adjust_lr_fn": str}
    try:
        for name, _, text in (
            item.strip().partition("=") for item in filter(None, (options.optim_args or "").split(","))
        ):
            settings[name] = kinds[name](text)  # type: ignore[operator]
        torch.optim.Muon([torch.zeros(1, 1)], **settings)  # type: ignore[arg-type]
    except (KeyError, ValueError) as error:
        raise UserError(f"--optim_args: Muon takes {', '.join(kinds)} ({first_line(error)}). Fix them.") from None
    return settings


def build_muon(trained: nn.Module, decayed: set[str], options: Options) -> MuonWithAdamW:
    """`decayed` names the weights that take weight decay."""
    models = [causal_lm(each) for each in trained.modules() if isinstance(each, PreTrainedModel)]
    heads = [layer for model in models for layer in (model.get_output_embeddings(), getattr(model, "score", None))]
    heads += [each for each in trained.modules() if isinstance(each, nn.Embedding)]
    classifier = encoder_head_modules(models[0]) if is_encoder(models[0].config) else []
    outer = {weight for layer in heads if layer is not None for weight in layer.parameters()}
    weights = {name: weight for name, weight in trained.named_parameters() if weight.requires_grad}
    others = {
        name: weight
        for name, weight in weights.items()
        if weight.ndim != 2 or weight in outer or {*classifier, "token_adapter"}.intersection(name.split("."))
    }
    groups: list[dict[str, Any]] = [
        {"params": [weight for name, weight in others.items() if name in decayed]},
        {"params": [weight for name, weight in others.items() if name not in decayed], "weight_decay": 0.0},
    ]
    betas = options.adam_beta1, options.adam_beta2
    adamw = torch.optim.AdamW(groups, options.learning_rate, betas, options.adam_epsilon, options.weight_decay)
    matrices = [weight for name, weight in weights.items() if name not in others]
    return MuonWithAdamW(torch.optim.Muon([{"params": matrices}], **muon_settings(options)), adamw)
