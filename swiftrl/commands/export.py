"""`swiftrl export`: a checkpoint as a model of its own, in a folder and perhaps on the hub."""

import json
import shlex
import shutil
from pathlib import Path

from swiftrl import outcome
from swiftrl.checkpoints import MANIFEST, read_record
from swiftrl.console import notice, say
from swiftrl.errors import require
from swiftrl.export.lineage import check_lineage
from swiftrl.options.options import Options
from swiftrl.options.preflight import require_package
from swiftrl.options.stored import adapter_config
from swiftrl.runs.model_files import files_in, replace_model, require_replaceable
from swiftrl.runs.signals import unwinding
from swiftrl.scratch import Scratch, draft_folder

ADVICE = "Make room, or give another --output_dir."


def export(options: Options) -> int:
    merged_adapters = check_lineage(options)
    if options.adapters and not options.merge_lora:
        return _push_adapter(options, merged_adapters)
    target = Path(options.output_dir).expanduser().resolve()
    _check_target(options, target)
    if method := options.target.quant_method:
        require_package("bitsandbytes" if method == "bnb" else "llmcompressor", f"--quant_method {method}")

    from swiftrl.commands.calibration import calibration_rows
    from swiftrl.commands.encoding import open_trained, with_stored_dtype
    from swiftrl.commands.task_encoding import open_task
    from swiftrl.export import hub, ollama
    from swiftrl.export.files import write_model, write_settings, writing
    from swiftrl.export.model_card import is_generated, model_card
    from swiftrl.export.quantise import check_device, with_group_size, write_quantised
    from swiftrl.export.task_files import write_task_model
    from swiftrl.model.score_head import has_score_head

    if options.has_task:
        options, source, encoder = open_task(options, None)
        options = with_stored_dtype(options, source)
    else:
        options, source = open_trained(options)
    require(
        not ((method or options.to_ollama) and has_score_head(options, source)),
        "a reward model is exported only as it is. Leave out --quant_method and --to_ollama.",
    )
    require(source.template or not options.to_ollama, "--to_ollama needs a chat template. Give one as --chat_template.")
    ollama_file = ollama.modelfile(options, source) if options.to_ollama else None
    check_device(options)
    options = with_group_size(options, source)
    repository = hub.claim(options) if options.push_to_hub else None
    say(f"Model    {' + '.join([options.model, *options.adapters])}, in {options.torch_dtype}")
    if options.quant_method:
        notice(f"the adapter was trained on {options.quant_bits}-bit linear layers, so it is merged into their values.")
    auto_class = "AutoModelForSequenceClassification" if has_score_head(options, source) else source.auto_class.__name__
    card = target / "README.md"
    with unwinding(), writing(target, ADVICE), draft_folder(target if target.is_dir() else target.parent) as draft:
        if options.has_task:
            gap = write_task_model(options, source, encoder, draft)
            change, metrics = f"its outputs moved by {gap:.2g} on average", {"gap": gap}
        else:
            rows = calibration_rows(options, source) if method else None
            drift = write_quantised(options, source, draft, *rows) if rows else write_model(options, source, draft)
            change, metrics = str(drift), {"kl": drift.kl, "agreement": drift.agreement}
        if ollama_file:
            (draft / "Modelfile").write_text(ollama_file, encoding="utf-8")
            ollama.add_rope_keys(draft)
        write_settings(options, draft, merged_adapters)
        if card.exists() and not is_generated(card):
            notice(f"{card} is not as swiftrl wrote it, so it is kept, and no model card is written.")
        else:
            (draft / card.name).write_text(model_card(options, auto_class), encoding="utf-8")
        files = files_in(draft)
        if target.exists():
            replace_model(draft, target)
        else:
            draft.rename(target)
    outcome.tell(folder=target, checkpoint=target, metrics=metrics)
    size = sum(file.stat().st_size for file in target.glob("*.safetensors")) / 1e6
    say(f"Change   {change}\nExported {target}, with {size:,.0f} MB of weights")
    if ollama_file:
        say(f"Next     ollama create NAME -f {shlex.quote(str(target / 'Modelfile'))}")
    if repository:
        hub.upload(options, repository, target, files, kept=True)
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
    args = read_record(target / "args.json")
    is_export = "merged_adapters" in args or "swift_version" in args
    require(
        not (target / "logging.jsonl").exists() and (is_export or not (target / "args.json").exists()),
        f"{target} holds a run's records, or an args.json that would be overwritten. Give another --output_dir.",
    )
    require_replaceable(target)


def _push_adapter(options: Options, held_adapters: list[str]) -> int:
    """Upload an unmerged adapter, without the optimizer state and without files that record local paths."""
    from swiftrl.export import hub
    from swiftrl.export.files import write_settings
    from swiftrl.export.model_card import base_on_hub, model_card

    (adapter,) = options.adapters
    repository = hub.claim(options)
    if not (base := base_on_hub(options)):
        notice(f"the upload names no base, since {options.model} is a local folder. Give its hub id as --model.")
    with Scratch() as scratch:
        (folder := Path(scratch, "adapter")).mkdir()
        for pattern in ("adapter_model.*", "tokenizer*", "*processor_config.json", "chat_template.*"):
            for file in Path(adapter).glob(pattern):
                shutil.copy(file, folder)
        config = adapter_config(adapter) | {"base_model_name_or_path": base}
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        write_settings(options, folder, held_adapters)
        (folder / "README.md").write_text(model_card(options, "PeftModel"), encoding="utf-8")
        hub.upload(options, repository, folder, files_in(folder), kept=False)
    outcome.tell(folder=adapter, checkpoint=adapter)
    say(f"Uploaded {repository}")
    return 0
