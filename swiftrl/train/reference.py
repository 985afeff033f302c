"""The reference: a model of its own, or the policy with other adapters or none."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import PeftModel
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn
from transformers import TrainerCallback
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.utils import use_adapter

from swiftrl.distributed import shards
from swiftrl.errors import UserError, first_line
from swiftrl.model.load import causal_lm
from swiftrl.model.rounding import round_stochastically
from swiftrl.model.token_rows import expose_head_bias
from swiftrl.train.aux_checkpoint import AuxCheckpoint
from swiftrl.train.runner import ModelRunner

ADAPTER = "ref"  # TRL's name for its frozen copy of a loaded adapter


class Reference(TrainerCallback):
    """As a callback, it does what --sync_ref_model asks."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        options, policy, model = runner.options, runner.models.policy, runner.models.reference
        if model is None and options.ref_adapters not in ([], options.adapters):
            _load_adapter(policy, options.ref_adapters[0])
        elif ADAPTER in getattr(policy, "peft_config", ()):
            _copy_token_rows(policy)
        if options.sync_ref_model and model is not None:
            if list(map(shards.shape, model.parameters())) != list(map(shards.shape, policy.parameters())):
                raise UserError("--sync_ref_model needs a --ref_model of the policy's shape. Leave out one.")
            parameters = dict(causal_lm(model).named_parameters())
            runner.aux_checkpoints.append(AuxCheckpoint("reference", model, parameters, runner.offloader))

    @contextmanager
    def model(self) -> Iterator[nn.Module]:
        """Within this context, calling the result gives the reference's outputs."""
        models = self.runner.models
        if models.reference is not None:
            with self.runner.offloader.on_device(models.reference):
                yield models.reference
        else:
            with use_adapter(models.policy, ADAPTER if ADAPTER in models.policy.peft_config else None):
                yield models.trained

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        options, step = self.runner.options, self.runner.context.global_step
        if options.sync_ref_model and step % options.ref_model_sync_steps == 0:
            with self.model() as reference, torch.no_grad():
                pairs = zip(self.runner.models.policy.parameters(), reference.parameters(), strict=True)
                for index, (policy, own) in enumerate(pairs):
                    _move_towards(own, policy, options.ref_model_mixup_alpha, (step, index))

    def free(self) -> None:
        """Hooks and DeepSpeed may keep the model alive, so the memory of each weight is released."""
        model, self.runner.models.reference = self.runner.models.reference, None
        if model is not None:
            for parameter in model.parameters():
                shards.free(parameter)


def _move_towards(own: nn.Parameter, policy: nn.Parameter, share: float, seed: object) -> None:
    if shards.under_zero3(policy):
        # One weight at a time, since TRL gathers all that it is given at once.
        SyncRefModelCallback.sync_target_model(nn.ParameterList([policy]), nn.ParameterList([own]), share)
    else:
        ours, theirs = shards.local(own), shards.local(policy)
        ours.copy_(round_stochastically(ours.float().lerp(theirs.float(), share), ours.dtype, seed))


def _copy_token_rows(policy: PeftModel) -> None:
    """TRL's copy of a loaded adapter leaves out its trained embedding rows."""
    for module in policy.modules():
        if isinstance(module, TrainableTokensLayer):
            module.trainable_tokens_delta[ADAPTER].data.copy_(module.trainable_tokens_delta["default"])


def _load_adapter(policy: PeftModel, folder: str) -> None:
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
