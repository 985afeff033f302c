"""The policy that a run is held close to: a model of its own, or the policy under other adapters or none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn
from transformers import TrainerCallback
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.utils import use_adapter

from swiftrl.errors import UserError, first_line
from swiftrl.model import shards
from swiftrl.model.load import causal_lm
from swiftrl.model.rounding import round_stochastically
from swiftrl.model.token_rows import expose_head_bias
from swiftrl.trainers.extras import Extras

ADAPTER = "ref"  # TRL's name for its copy of a loaded adapter


class Reference(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer, options = trainer, trainer.options
        if trainer.ref_model is None and options.ref_adapters not in ([], options.adapters):
            _load_adapter(trainer.model, options.ref_adapters[0])
        elif ADAPTER in getattr(trainer.model, "peft_config", ()):
            _copy_token_rows(trainer.model)
        if options.sync_ref_model:
            model, parameters = trainer.ref_model, dict(causal_lm(trainer.ref_model).named_parameters())
            sizes = [list(map(shards.shape, each.parameters())) for each in (model, trainer.model)]
            if sizes[0] != sizes[1]:
                raise UserError("--sync_ref_model needs a --ref_model of the policy's shape. Leave out one.")
            trainer.add_callback(self)
            trainer.extras.append(Extras("reference", model, parameters, trainer.resting))

    @contextmanager
    def __call__(self) -> Iterator[Any]:
        """What to call for its scores."""
        trainer = self.trainer
        if trainer.ref_model is not None:
            with trainer.resting.on_device(trainer.ref_model):
                yield trainer.ref_model
        else:
            with use_adapter(trainer.model, ADAPTER if ADAPTER in trainer.model.peft_config else None):
                yield trainer.policy

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        options = self.trainer.options
        if state.global_step % options.ref_model_sync_steps == 0:
            with self() as reference, torch.no_grad():
                pairs = zip(self.trainer.model.parameters(), reference.parameters(), strict=True)
                for place, (policy, own) in enumerate(pairs):
                    _move_towards(own, policy, options.ref_model_mixup_alpha, (state.global_step, place))

    def free(self) -> None:
        """Hooks and DeepSpeed may keep the model alive, so its weights are let go one by one."""
        model, self.trainer.ref_model = self.trainer.ref_model, None
        for parameter in () if model is None else model.parameters():
            for tensor in (parameter, getattr(parameter, "ds_tensor", parameter)):
                tensor.data = tensor.new_empty(0)


def _move_towards(own: nn.Parameter, policy: nn.Parameter, share: float, seed: object) -> None:
    if shards.is_sharded(policy):
        # A weight at a time, since TRL gathers all that it is given.
        SyncRefModelCallback.sync_target_model(nn.ParameterList([policy]), nn.ParameterList([own]), share)
    else:
        own.copy_(round_stochastically(own.float().lerp(policy.float(), share), own.dtype, seed))


def _copy_token_rows(policy: Any) -> None:
    """TRL's copy of a loaded adapter leaves them out."""
    for module in policy.modules():
        if isinstance(module, TrainableTokensLayer):
            module.trainable_tokens_delta[ADAPTER].data.copy_(module.trainable_tokens_delta["default"])


def _load_adapter(policy: Any, folder: str) -> None:
    if ADAPTER in policy.peft_config:
        policy.delete_adapter(ADAPTER)
    try:
        policy.load_adapter(folder, ADAPTER)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"--ref_adapters {folder} does not fit --model. Name its base with --ref_model.\n  {first_line(error)}"
        ) from None
    policy.set_adapter("default")
    expose_head_bias(policy)
