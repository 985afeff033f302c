"""Flags for vision-language models."""

from typing import Any

from swiftrl.options.flag import flag, flag_group


@flag_group
class VisionFlags:
    """Images and video"""

    freeze_vit: bool = flag(True, "Leave the vision tower untrained. With LoRA, false gives it adapters.")
    freeze_aligner: bool = flag(True, "The same for the aligner, which joins the tower to the language model.")
    freeze_llm: bool = flag(False, "The same for the language model.")
    vit_lr: float | None = flag(None, "The vision tower's own learning rate.", least=0)
    aligner_lr: float | None = flag(None, "The aligner's own learning rate.", least=0)
    vit_gradient_checkpointing: bool | None = flag(
        None, "Checkpoint the vision tower's activations. Default: as --gradient_checkpointing."
    )
    max_pixels: int | None = flag(None, "Shrink larger images to this area before the processor sees them.", least=1)
    processor_kwargs: dict[str, Any] = flag(
        {}, """Settings of the model's processor, such as '{"do_image_splitting": false}'."""
    )
    norm_bbox: str | None = flag(
        None,
        "Boxes run from 0 to 1000, or are in pixels of the resized image. Default: norm1000; none for Qwen2.5-VL.",
        choices=("norm1000", "none"),
    )
