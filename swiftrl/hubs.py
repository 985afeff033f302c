"""Downloading a repository from Hugging Face or ModelScope."""

import re
from collections.abc import Sequence
from importlib.util import find_spec

from swiftrl.errors import UserError, first_line, require

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
WEIGHTS = ("*.safetensors", "*.bin")
# Weights in other frameworks' formats, and a trainer's state.
UNUSED = ("*.pth", "*.pt", "*.gguf", "*.onnx", "*.h5", "*.ot", "*.msgpack", "*.zip", "consolidated*", "onnx/*")


def download(name: str, use_hf: bool, revision: str | None = None, without: Sequence[str] = ()) -> str:
    """Download a model or an adapter, except the files that match `without`, and return its folder."""
    require(use_hf or find_spec("modelscope"), f"{name} on ModelScope needs a package. Run `pip install modelscope`.")
    if use_hf:
        from huggingface_hub import snapshot_download
    else:
        from modelscope import snapshot_download
    try:
        return str(snapshot_download(name, revision=revision, ignore_patterns=[*UNUSED, *without]))
    except Exception as error:  # the clients raise many kinds
        raise UserError(
            f"{name} is no folder here, and {'Hugging Face' if use_hf else 'ModelScope'} did not give it. Check the "
            f"path or the id, and your access to it.\n  {first_line(error)}"
        ) from None
