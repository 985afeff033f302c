"""The policy that a run is held close to: a model of its own, or the policy under other adapters or none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import TrainerCallback
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.utils import use_adapter

from swiftrl.errors import UserError, first_line
from swiftrl.model import shards
from swiftrl.model.load import causal_lm
from swiftrl.trainers.extras import Extras

ADAPTER = "ref"  # TRL's name for its copy of a loaded adapter


class Reference(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer, options = trainer, trainer.options
        if trainer.ref_model is None and options.ref_adapters not in ([], options.adapters):
            _load_adapter(trainer.model, options.ref_adapters[0])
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
            with trainer.resting.awake(trainer.ref_model):
                yield trainer.ref_model
        else:
            with use_adapter(trainer.model, ADAPTER if ADAPTER in trainer.model.peft_config else None):
                yield trainer.policy

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        options = self.trainer.options
        if state.global_step % options.ref_model_sync_steps == 0:
            with self() as reference:
                # A weight at a time, since TRL gathers all that it is given.
                for pair in zip(self.trainer.model.parameters(), reference.parameters(), strict=True):
                    policy, own = (nn.ParameterList([parameter]) for parameter in pair)
                    SyncRefModelCallback.sync_target_model(policy, own, options.ref_model_mixup_alpha)

    def free(self) -> None:
        """Hooks and DeepSpeed may keep the model alive, so its weights are let go one by one."""
        model, self.trainer.ref_model = self.trainer.ref_model, None
        for parameter in () if model is None else model.parameters():
            for tensor in (parameter, getattr(parameter, "ds_tensor", parameter)):
                tensor.data = tensor.new_empty(0)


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
