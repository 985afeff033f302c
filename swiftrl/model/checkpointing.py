"""Turning a model's gradient checkpointing on and off. transformers 5.23 renamed it to activation checkpointing."""

from typing import Any

from transformers import PreTrainedModel

MODEL_SETTINGS = ("every_n_layers", "offload")  # transformers' own; the other settings go to torch's checkpoint()


def set_checkpointing(model: PreTrainedModel, on: bool, settings: dict[str, Any]) -> None:
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if on:
        own = {key: value for key, value in settings.items() if key in MODEL_SETTINGS}
        for_torch = {key: value for key, value in settings.items() if key not in own}
        getattr(model, f"{name}_checkpointing_enable")({"use_reentrant": False} | for_torch, **own)
    elif getattr(model, f"is_{name}_checkpointing"):
        getattr(model, f"{name}_checkpointing_disable")()
