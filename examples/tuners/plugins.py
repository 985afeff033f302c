"""A loss and a callback, for plugins.sh."""

from pathlib import Path

from swift.callbacks import TrainerCallback, callbacks_map
from swift.loss import BaseLoss, loss_map
from swift.trainers import per_token_loss_func


class Focal(BaseLoss):
    """Tokens that the model already predicts well count less (Lin et al., 2017)."""

    def __call__(self, outputs, labels, *, num_items_in_batch, **kwargs):
        losses = per_token_loss_func(outputs, labels)
        return ((1 - (-losses).exp()) ** 2 * losses).sum() / num_items_in_batch


class StopFile(TrainerCallback):
    """End the run, with a checkpoint, once its folder has a file called STOP."""

    def on_step_end(self, args, state, control, **kwargs):
        if Path(args.output_dir, "STOP").exists():
            control.should_training_stop = control.should_save = True


loss_map["focal"] = Focal
callbacks_map["stop_file"] = StopFile
