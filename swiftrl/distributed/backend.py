"""What the training step needs of the engine that wraps the model. This one is plain torch, alone or under DDP."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor, nn

ModelCall = Callable[..., dict[str, Tensor]]


class Backend:
    steps_optimizer = False  # whether `step` does; otherwise transformers' Trainer does, after the training step
    shards_weights = False

    def __init__(self, accelerator: Accelerator, policy: nn.Module) -> None:
        self.accelerator = accelerator
        self.policy = policy

    def start(self, wrapped: nn.Module) -> None:
        """Called with the wrapped model, before it first runs."""

    def prepare_trained(self, model: nn.Module) -> None:
        """Put a model that trains on its device. Its float16 weights become float32, as the loss scaler needs."""
        for parameter in model.to(self.accelerator.device).parameters():
            if parameter.requires_grad and parameter.dtype == torch.float16:
                parameter.data = parameter.data.float()

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        """What to call in place of a model that does not train."""
        return self.accelerator.prepare_model(model, evaluation_mode=True)

    def micro_batch(self, wrapped: nn.Module, is_last: bool) -> AbstractContextManager[None]:
        """The context of a micro-batch's forward and backward pass. Gradients are reduced in the step's last."""
        return nullcontext() if is_last else self.accelerator.no_sync(wrapped)

    def outlasting(self, model: ModelCall) -> ModelCall:
        """The call to use for a forward pass whose backward pass comes only after those of later ones."""
        return model

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.accelerator.backward(loss)

    def step(self) -> bool:
        """Update the weights, if `steps_optimizer`. False if the gradients were not finite, and nothing changed."""
        raise NotImplementedError

    def needs_all_ranks(self, trained: bool) -> bool:
        """Whether the vision parts must now run on every rank or none: to gather weights, or to reduce gradients."""
        return False

    def plain_layers(self) -> AbstractContextManager[None]:
        """A context in which the policy has its own layers and names of weights. Those may still be sharded."""
        return nullcontext()

    def gather_full_params(self) -> AbstractContextManager[None]:
        """A context in which every rank holds the policy's full weights, and can run it on its own."""
        return nullcontext()
