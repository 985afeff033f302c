"""A vision-language model's processor, with the settings of --processor_kwargs."""

from typing import Any

from transformers import AutoProcessor, ProcessorMixin

from swiftrl.errors import UserError, did_you_mean, first_line, require


def open_processor(folder: str, settings: dict[str, Any], hub: dict[str, Any]) -> ProcessorMixin:
    try:
        processor = AutoProcessor.from_pretrained(folder, **hub)
        require(
            hasattr(processor, "image_processor") or not settings, "--processor_kwargs is for images. Leave it out."
        )
        if settings:
            # transformers silently ignores a setting that it does not know.
            known = {*processor.to_dict(), *processor.image_processor.to_dict()}
            known |= {*processor.image_processor.valid_kwargs.__annotations__}
            for name in settings.keys() - known:
                raise UserError(f"--processor_kwargs: the processor has no `{name}`.{did_you_mean(name, known)}")
            processor = AutoProcessor.from_pretrained(folder, **hub, **settings)
    except ImportError as error:
        raise UserError(f"the model's processor needs another package. Install it.\n  {first_line(error)}") from None
    require(
        (hasattr(processor, "image_processor") and getattr(processor, "image_token", None))
        or (hasattr(processor, "feature_extractor") and getattr(processor, "audio_token", None)),
        f"{folder} has no processor that puts images or audio in the text. Save the model's own processor beside it.",
    )
    if type(processor).__name__ == "InternVLProcessor":  # its video processor ships with another model's settings
        for name in ("size", "image_mean", "image_std"):
            setattr(processor.video_processor, name, getattr(processor.image_processor, name))
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor
