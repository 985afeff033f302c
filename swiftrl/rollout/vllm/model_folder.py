"""The folder that a colocated vLLM starts from: the policy's config and tokenizer, without weights."""

import copy
import shutil
from pathlib import Path

from swiftrl.data.cache import cache_folder, digest
from swiftrl.errors import UserError
from swiftrl.model.source import ModelSource
from swiftrl.rollout.weights import Weights
from swiftrl.scratch import draft_folder


def model_folder(source: ModelSource, weights: Weights) -> Path:
    """Write the folder, and name it by a hash of its files: the path is part of vLLM's compile cache key."""
    config = copy.deepcopy(weights.model.config)
    vars(config).pop("quantization_config", None)
    config.architectures = [type(weights.model).__name__]
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = weights.tied
    parent = cache_folder() / "vllm"
    try:
        with draft_folder(parent) as draft:
            config.save_pretrained(draft)
            (source.multimodal.processing.processor if source.multimodal else source.tokenizer).save_pretrained(draft)
            folder = parent / digest(sorted(draft.rglob("*")))[:32]
            # Each file appears whole, since other ranks and runs may be reading the same folder.
            shutil.copytree(draft, folder, copy_function=lambda old, new: Path(old).replace(new), dirs_exist_ok=True)
    except OSError as error:
        raise UserError(
            f"vLLM's config cannot be stored in {parent}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
        ) from None
    return folder
