"""Finding what to resume from, and checking that this command can. No torch."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from swiftrl.checkpoints import (
    FORMAT_VERSION,
    FSDP_SHARDS,
    MANIFEST,
    flaw,
    newest_intact,
    read_record,
    resume_flaw,
)
from swiftrl.console import notice
from swiftrl.errors import require
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.options.zero import zero_stage
from swiftrl.redact import redacted_flag
from swiftrl.runs.folder import FINISHED

AUTO = "auto"
LEFT_OUT = ("resume_from_checkpoint", "resume_only_model", "hub_token")  # of the command that resumes
LAUNCH = ("CUDA_VISIBLE_DEVICES", "NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


def find_resumption(options: Options) -> Options:
    """Replace `auto` with the checkpoint that it stands for, or with None."""
    if options.resume_from_checkpoint != AUTO:
        return options
    run, checkpoint, passed = _newest(options)
    if environment.RELAUNCHED not in os.environ:
        for text in passed:
            notice(text)
    options = replace(options, continued_run=str(run) if run else None)
    return replace(options, resume_from_checkpoint=str(checkpoint) if checkpoint else None)


def has_finished(options: Options) -> bool:
    return bool(options.continued_run and Path(options.continued_run, FINISHED).exists())


def _newest(options: Options) -> tuple[Path | None, Path | None, list[str]]:
    """Return the newest run, its newest intact checkpoint, and a notice for each newer one that is damaged."""
    root = Path(options.output_dir).expanduser().resolve()
    passed: list[str] = []
    numbered = [(int(found[1]), path) for path in root.glob("v*") if (found := re.match(r"v(\d+)-", path.name))]
    for run in [path for _, path in sorted(numbered, reverse=True)] if options.add_version else [root]:
        checkpoint = newest_intact(run, flaw, passed.append)
        if checkpoint or (run / FINISHED).exists():
            return run, checkpoint, passed
    return None, None, passed


def check_resumable(options: Options) -> None:
    if not options.resume_from_checkpoint or has_finished(options):
        return
    folder = Path(options.resume_from_checkpoint)
    subject = f"--resume_from_checkpoint {folder}"
    afresh = "or add --resume_only_model true to take its weights alone."
    require(
        (folder / "trainer_state.json").is_file(),
        f"{subject} has no trainer_state.json. Give a checkpoint-N folder, or auto.",
    )
    if (folder / MANIFEST).exists():
        version = read_record(folder / MANIFEST).get("format_version")
        require(not isinstance(version, int) or version <= FORMAT_VERSION, f"{subject} is of a later swiftrl. Upgrade.")
    problem = None if options.continued_run else resume_flaw(folder)  # `auto` chooses only intact checkpoints
    require(not problem, f"{subject} is not whole: {problem}. Give an earlier one, or auto.")
    is_adapter = (folder / "adapter_config.json").is_file()
    require(
        is_adapter == options.has_adapters or not any(folder.glob("*.safetensors")),
        f"{subject} was trained with --tuner_type {'lora' if is_adapter else 'full'}. Resume it in the same way.",
    )
    if options.resume_only_model:
        return
    sharded = any(folder.glob("global_step*"))
    require(
        _has_optimizer(folder),
        f"{subject} holds no optimizer. Give a checkpoint saved without --save_only_model, {afresh}",
    )
    require(
        sharded == bool(options.deepspeed),
        f"{subject} was saved {'with' if sharded else 'without'} --deepspeed. Resume it in the same way, {afresh}",
    )
    stored = read_record(folder / "args.json")
    for name in ("deepspeed_autotp_size", "expert_parallel_size"):
        size = stored.get(name) or 1
        require(size == getattr(options, name), f"{subject} was saved with --{name} {size}. Resume it so, {afresh}")
    ranks = stored.get("world_size") if (folder / FSDP_SHARDS).is_dir() else None
    require(
        ranks == (options.world_size if options.fsdp else None),
        f"{subject} was saved {f'with --fsdp on {ranks} ranks' if ranks else 'without --fsdp'}. "
        f"Resume it in the same way, {afresh}",
    )
    for name, is_needed in (("critic", options.spec.has_critic), ("reference", options.sync_ref_model)):
        require(
            not is_needed or (folder / name / "weights.safetensors").is_file(),
            f"{subject} holds no {name}. Resume it with the flags that made it, {afresh}",
        )
    if shards := len(list(folder.glob("global_step*/*zero_pp_rank_*_optim_states.pt"))):
        stage_3 = any(folder.glob("global_step*/zero_pp_rank_*_model_states.pt"))
        require(
            (shards == options.world_size or options.save_on_each_node) and stage_3 == (zero_stage(options) == 3),
            f"{subject} is sharded over {shards} ranks, by ZeRO-{3 if stage_3 else '1 or 2'}. "
            f"Resume it in the same way, {afresh}",
        )


def _has_optimizer(checkpoint: Path) -> bool:
    return any(any(checkpoint.glob(name)) for name in ("optimizer.pt", "global_step*", FSDP_SHARDS))


def resume_command(options: Options, checkpoint: Path) -> str:
    """Return the command line that resumes from `checkpoint`. It uses `auto`, unless that would find another one."""
    start = AUTO if _newest(options)[1] == checkpoint else str(checkpoint)
    words: list[str] = []
    name = ""
    for word in options.words:
        name = word[2:].replace("-", "_").partition("=")[0] if word.startswith("--") else name
        if name not in LEFT_OUT:
            words.append(redacted_flag(name, word))
    words += ["--resume_from_checkpoint", start]
    if not _has_optimizer(checkpoint):
        words += ["--resume_only_model", "true"]
    names = LAUNCH if environment.count("NNODES") > 1 else LAUNCH[:2]
    variables = {name: os.environ[name] for name in names if os.environ.get(name)} | environment.media_settings()
    prefix = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    reminder = ["# and your --hub_token"] if options.hub_token else []
    return " ".join([*prefix, "swiftrl", shlex.join(words), *reminder])
