"""`swiftrl export`: a checkpoint as a model of its own, in a folder and perhaps on the hub."""

import shutil
import tempfile
from pathlib import Path

from swiftrl import outcome
from swiftrl.after.lineage import check_lineage
from swiftrl.console import notice, say
from swiftrl.errors import require
from swiftrl.options.options import Options
from swiftrl.runs.checkpoints import MANIFEST
from swiftrl.runs.signals import unwinding

# Of an earlier model, these would be loaded in place of the new one's files.
STALE = (
    "model*.safetensors", "model.safetensors.index.json", "adapter_config.json", "adapter_model.safetensors",
    "chat_template.json",
)  # fmt: skip
CURE = "Make room, or give another --output_dir."


def export(options: Options) -> int:
    merged_adapters = check_lineage(options)
    if options.adapters and not options.merge_lora:
        return _push_adapter(options)
    target = Path(options.output_dir).expanduser().resolve()
    _check_target(options, target)

    from swiftrl.after import hub
    from swiftrl.after.card import model_card
    from swiftrl.after.exported import write_model, write_settings, writing
    from swiftrl.commands.encoding import open_trained
    from swiftrl.model.scorers import is_scorer

    source = open_trained(options)
    repository = hub.claim(options) if options.push_to_hub else None
    say(f"Model    {' + '.join([options.model, *options.adapters])}, in {options.torch_dtype}")
    if options.quant_method:
        notice(f"the adapter was trained on {options.quant_bits}-bit linear layers, so it is merged into their values.")
    auto_class = "AutoModelForSequenceClassification" if is_scorer(options, source) else source.auto_class.__name__
    with unwinding(), writing(target, CURE):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".exporting-", dir=target if target.is_dir() else target.parent
        ) as place:
            (draft := Path(place, "model")).mkdir()
            write_model(options, source, draft)
            write_settings(options, draft, merged_adapters)
            (draft / "README.md").write_text(model_card(options, auto_class), encoding="utf-8")
            files = _publish(draft, target)
    outcome.tell(folder=target, checkpoint=target)
    say(f"Exported {target}")
    if repository:
        hub.upload(options, repository, target, files, STALE, kept=True)
        say(f"Uploaded {repository}")
    return 0


def _check_target(options: Options, target: Path) -> None:
    sources = [Path(name).expanduser().resolve() for name in (options.model, *options.adapters)]
    require(target not in sources, f"--output_dir {target} is what is being exported. Give another folder.")
    require(target.is_dir() or not target.exists(), f"--output_dir {target} is a file. Give a folder.")
    require(not (target / MANIFEST).exists(), f"--output_dir {target} is a run's checkpoint. Give another folder.")
    require(
        options.exist_ok or not (target.is_dir() and any(target.iterdir())),
        f"{target} exists. Give another --output_dir, or add --exist_ok true to replace the model in it.",
    )


def _publish(draft: Path, target: Path) -> list[str]:
    """In a folder that exists, files that are no part of a model stay. Returns the names of the new ones."""
    files = [path.relative_to(draft).as_posix() for path in sorted(draft.rglob("*")) if path.is_file()]
    if not target.exists():
        draft.rename(target)
        return files
    for stale in [path for pattern in STALE for path in target.glob(pattern)]:
        stale.unlink()
    for name in files:
        (target / name).parent.mkdir(exist_ok=True)
        (draft / name).replace(target / name)
    return files


def _push_adapter(options: Options) -> int:
    """Without the optimizer, and without the records that name this machine's paths."""
    from swiftrl.after import hub
    from swiftrl.after.card import model_card

    (adapter,), repository = options.adapters, hub.claim(options)
    with tempfile.TemporaryDirectory(prefix="swiftrl-") as folder:
        for pattern in ("adapter_*", "tokenizer*", "*processor_config.json", "chat_template.*"):
            for file in Path(adapter).glob(pattern):
                shutil.copy(file, folder)
        Path(folder, "README.md").write_text(model_card(options, "PeftModel"), encoding="utf-8")
        hub.upload(options, repository, Path(folder), ["*"], STALE, kept=False)
    outcome.tell(folder=adapter, checkpoint=adapter)
    say(f"Uploaded {repository}")
    return 0
