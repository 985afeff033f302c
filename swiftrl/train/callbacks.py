"""The callbacks that flags switch on."""

import math

from transformers import (
    EarlyStoppingCallback,
    PreTrainedModel,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from swiftrl.errors import require
from swiftrl.model.parts import layers_in, text_part
from swiftrl.options.options import Options
from swiftrl.seeds import seeded


def flag_callbacks(options: Options, model: PreTrainedModel) -> list[TrainerCallback]:
    callbacks: list[TrainerCallback] = []
    if options.early_stop_interval:
        callbacks.append(EarlyStoppingCallback(options.early_stop_interval))
    if options.max_epochs:
        callbacks.append(MaxEpochs(options.max_epochs))
    if options.lisa_activated_layers:
        callbacks.append(Lisa(options, model))
    return callbacks


class MaxEpochs(TrainerCallback):
    """It ends the run as its last step would: with an evaluation and a checkpoint, unless the step has had them."""

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs
        self._evaluated = self._saved = -1

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._evaluated = state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._saved = state.global_step

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if math.ceil(state.epoch or 0) >= self.epochs:
            control.should_training_stop = True
            control.should_evaluate = args.eval_strategy != "no" and self._evaluated != state.global_step
            control.should_save = args.save_strategy != "no" and self._saved != state.global_step


class Lisa(TrainerCallback):
    """LISA (Pan et al., 2024): of the layers that no flag freezes, a few train at a time. The draws follow the step."""

    def __init__(self, options: Options, model: PreTrainedModel) -> None:
        self.options = options
        trained = ([w for w in layer.parameters() if w.requires_grad] for layer in layers_in(text_part(model)))
        self.layers = list(filter(None, trained))
        require(
            options.lisa_activated_layers <= len(self.layers),
            f"--lisa_activated_layers is above the {len(self.layers)} layers that train. Lower it.",
        )

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        rng = seeded((self.options.seed, state.global_step // self.options.lisa_step_interval))
        active = rng.sample(range(len(self.layers)), self.options.lisa_activated_layers)
        for index, weights in enumerate(self.layers):
            for weight in weights:
                weight.requires_grad_(index in active)
