"""ms-swift's registries of losses, metrics, optimizers and callbacks, and the classes that a plugin builds on."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a reward's worker loads plugins too, and need not import torch
    from torch import Tensor

loss_map: dict[str, Any] = {}
eval_metrics_map: dict[str, Any] = {}
optimizers_map: dict[str, Any] = {}
callbacks_map: dict[str, Any] = {}
REGISTRIES = {
    "loss_type": loss_map,
    "eval_metric": eval_metrics_map,
    "optimizer": optimizers_map,
    "callbacks": callbacks_map,
}


class Extension:
    def __init__(self, args: Any, trainer: Any) -> None:
        self.args, self.trainer = args, trainer


class BaseLoss(Extension):
    """It is called as `loss(outputs, labels, num_items_in_batch=..., loss_scale=...)`."""


class EvalMetrics(Extension):
    """A subclass has `compute_metrics(eval_prediction)`, which returns numbers by name."""

    def preprocess_logits_for_metrics(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        return logits


class OptimizerCallback(Extension):
    """What a subclass does not override is transformers' default."""

    def create_optimizer(self, model: Any = None) -> Any:
        from transformers import Trainer

        return Trainer.create_optimizer(self.trainer)

    def create_scheduler(self, num_training_steps: int, optimizer: Any) -> Any:
        from transformers import Trainer

        return Trainer.create_scheduler(self.trainer, num_training_steps, optimizer)


class TrainerCallback(Extension):
    """It may have any of the events of transformers' class of this name."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(name)


def per_token_loss_func(outputs: Any, labels: "Tensor", **_: object) -> "Tensor":
    """Each position's cross-entropy against the next label, flattened. It is 0 where that label is ignored."""
    from torch.nn.functional import cross_entropy

    return cross_entropy(outputs.logits.flatten(0, -2).float(), labels.roll(-1, -1).flatten(), reduction="none")
