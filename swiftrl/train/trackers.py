"""Sending metrics to TensorBoard, wandb, swanlab and MLflow."""

import os
from pathlib import Path

from transformers import TrainerCallback, TrainingArguments

from swiftrl.options.options import Options

PROJECT = "swiftrl"


def own_trackers(options: Options, config: TrainingArguments) -> list[TrainerCallback]:
    """Return the callbacks that transformers does not build, and put the settings of the others in the environment."""
    folder = Path(config.output_dir)
    config.run_name = options.run_name or str(Path(*folder.parts[-2:]))
    if options.logging_dir:
        os.environ["TENSORBOARD_LOGGING_DIR"] = options.logging_dir
    if "wandb" in options.report_to:
        os.environ.setdefault("WANDB_PROJECT", PROJECT)
    if "mlflow" in options.report_to:
        os.environ.setdefault("MLFLOW_EXPERIMENT_NAME", PROJECT)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    if "swanlab" not in options.report_to:
        return []
    # transformers' callback fails on today's swanlab, and swanlab fails on the variable that the callback reads.
    config.report_to.remove("swanlab")
    project = os.environ.pop("SWANLAB_PROJECT", None) or os.environ.get("SWANLAB_PROJ_NAME")
    from swanlab.integration.transformers import SwanLabCallback

    return [
        SwanLabCallback(
            project=options.swanlab_project or project or PROJECT,
            workspace=options.swanlab_workspace,
            experiment_name=config.run_name,
            mode=options.swanlab_mode,
        )
    ]
