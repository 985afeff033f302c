"""Uploading to Hugging Face."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from swiftrl.console import notice
from swiftrl.errors import UserError, first_line, require
from swiftrl.export.model_card import is_generated
from swiftrl.options.options import Options
from swiftrl.runs.model_files import MODEL_FILE


@contextmanager
def _asking(options: Options, kept: str = "") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # its client raises many kinds
        raise UserError(
            f"the hub did not take {options.hub_model_id}. Check the name, and that HF_TOKEN may write to it.{kept}"
            f"\n  {first_line(error)}"
        ) from None


def claim(options: Options) -> str:
    """Create or check the repository, and return its full name. This runs first, so that a bad token wastes no work."""
    api = HfApi()
    with _asking(options):
        name = api.create_repo(options.hub_model_id, private=options.hub_private_repo or None, exist_ok=True).repo_id
        require(
            not options.hub_private_repo or api.repo_info(name).private,
            f"{name} exists, and is public. Make it private on the hub, or give another --hub_model_id.",
        )
        require(
            options.exist_ok or set(api.list_repo_files(name)) <= {".gitattributes"},
            f"{name} holds files on the hub. Give another --hub_model_id, or add --exist_ok true.",
        )
    return str(name)


def upload(options: Options, name: str, folder: Path, files: list[str], kept: bool) -> None:
    """Replace the repository's model. Its other files stay, and so does a README that someone edited."""
    api = HfApi()
    with _asking(options, f" The model is in {folder}." if kept else ""):
        present = api.list_repo_files(name)
        if "README.md" in present and not is_generated(Path(api.hf_hub_download(name, "README.md"))):
            notice(f"the README of {name} is not as swiftrl wrote it, so it is kept.")
            files = [file for file in files if file != "README.md"]
        # List exact names, since a `*` in the hub's patterns also matches files in subfolders.
        stale = [file for file in present if MODEL_FILE.fullmatch(file) and file not in files]
        api.upload_folder(
            repo_id=name, folder_path=folder, commit_message=options.commit_message, allow_patterns=files,
            delete_patterns=stale,
        )  # fmt: skip
