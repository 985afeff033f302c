"""`swiftrl infer`, and what `sample`, `compare` and `eval` share with it. Cheap checks run before torch is imported."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from swiftrl import outcome
from swiftrl.console import is_first_rank, notice, say
from swiftrl.data.splits import Splits, read_splits
from swiftrl.errors import require
from swiftrl.export.lineage import check_lineage
from swiftrl.imports import import_and_freeze_gc
from swiftrl.inference.results import Record, Results
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.options.preflight import check_metric, require_package
from swiftrl.options.stored import own_checkpoint
from swiftrl.rewards.build import check_names
from swiftrl.rewards.plugins import load_plugins


def infer(options: Options) -> int:
    if options.world_size > 1 and (options.stream or not options.has_validation):
        require(not environment.is_launched(), "a chat or --stream runs in one process. Start it without torchrun.")
        notice("NPROC_PER_NODE: no effect in a chat or with --stream. vLLM's --vllm_tensor_parallel_size has one.")
        os.environ.update(NPROC_PER_NODE="1", NNODES="1")
    if (code := on_all_ranks(options)) is not None:
        return code
    splits = read_rows(options)
    trained = own_checkpoint(options)
    home = trained if trained and (trained / "args.json").is_file() else Path("result", Path(options.model).name)
    folder, name = home / "infer_result", None
    if options.result_path:
        folder, name = Path(options.result_path).parent, Path(options.result_path).name
    if options.do_predict and name:  # LLaMA-Factory's configs are run again as they are
        Results.set_aside_finished(folder.expanduser() / name)
    is_written = options.has_validation or options.result_path
    with opened(folder if is_written else None, name, options, splits) as results:
        metrics = _answer(options, splits, results)
        if results and options.has_validation:
            say(f"{'Results' if options.has_task else 'Completions'}: {results.path}")
        outcome.tell(folder=results.path.parent if results else ".", metrics=metrics)
    return 0


def _answer(options: Options, splits: Splits, results: Results | None) -> dict[str, float]:
    if options.has_task:
        import_and_freeze_gc("swiftrl.commands.predict")
        from swiftrl.commands.predict import predict

        return predict(options, splits, results)
    import_and_freeze_gc("swiftrl.commands.inference")
    from swiftrl.commands.inference import Engines, answer

    with closing(Engines()) as engines:
        return answer(options, splits, results, engines)


def on_all_ranks(options: Options) -> int | None:
    """Check the model's flags. If several processes are asked for, run the command in them; return its exit code."""
    if options.use_vllm:
        require_package("vllm", "--infer_backend vllm")
    if options.quant_method:
        require_package("bitsandbytes", f"a base of {options.quant_bits} bits")
    check_metric(options)
    check_lineage(options)
    if options.world_size == 1 or environment.is_launched():
        return None
    from swiftrl.commands.launch import relaunch

    os.environ[environment.STARTED] = environment.start_time()
    return relaunch(list(options.words))


def read_rows(options: Options) -> Splits:
    """The rows to answer are the result's `validation`."""
    load_plugins(options.external_plugins)
    check_names(options)
    splits = read_splits(replace(options, dataset=[]) if options.val_dataset else options)
    splits = Splits([], splits.train if options.command == "sample" else splits.validation, splits.skipped)
    labels = (row.columns["labels"] for selection in splits.validation for row in selection.rows())
    require(
        not options.metric or any(label is not None for label in labels),
        f"--metric {options.metric} needs reference responses, and these rows have none. Score them with "
        "--reward_funcs.",
    )
    return splits


@contextmanager
def opened(
    folder: Path | None, name: str | None, options: Options, splits: Splits, flag: str = "--result_path"
) -> Iterator[Results | None]:
    """The results file, on the first rank. It counts as finished if the block raises nothing."""
    if not (folder and is_first_rank()):
        yield None
        return
    with closing(Results(folder, name, _settings(options, splits) if splits.validation else None, flag)) as results:
        yield results
        results.finish()


def _settings(options: Options, splits: Splits) -> Record:
    """What must not have changed when a command resumes. A link such as last-checkpoint may lead to other weights."""
    rows = hashlib.sha256()
    for selection in splits.validation:
        rows.update(repr(selection.indices).encode())
        for row in selection.rows():
            rows.update(repr(row.as_record()).encode())
    files = [file for name in (options.model, *options.adapters) for file in sorted(Path(name).glob("*.safetensors"))]
    weights = hashlib.sha256(repr([(file.stat().st_size, file.stat().st_mtime_ns) for file in files]).encode())
    return options.as_dict() | {"data_fingerprint": rows.hexdigest()[:12], "weights": weights.hexdigest()[:12]}
