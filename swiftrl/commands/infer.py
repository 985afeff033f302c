"""`swiftrl infer`. Cheap checks run before torch is imported, as in training."""

import os
from contextlib import closing, nullcontext
from dataclasses import replace

from swiftrl.console import notice
from swiftrl.data.splits import read_splits
from swiftrl.errors import require
from swiftrl.export.lineage import check_lineage
from swiftrl.imports import import_and_freeze_gc
from swiftrl.inference.results import Results
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.options.preflight import require_package
from swiftrl.rewards.build import check_names
from swiftrl.rewards.plugins import load_plugins


def infer(options: Options) -> int:
    require(not environment.is_launched(), "infer runs in one process. Start it without torchrun.")
    if options.world_size > 1:
        notice("NPROC_PER_NODE: no effect on infer. For several GPUs, use vLLM's --vllm_tensor_parallel_size.")
        os.environ.update(NPROC_PER_NODE="1", NNODES="1")
    if options.use_vllm:
        require_package("vllm", "--infer_backend vllm")
    if options.quant_method:
        require_package("bitsandbytes", f"a base of {options.quant_bits} bits")
    check_lineage(options)
    load_plugins(options.external_plugins)
    check_names(options)
    splits = read_splits(replace(options, dataset=[]) if options.val_dataset else options)
    labels = (row.columns["labels"] for selection in splits.validation for row in selection.rows())
    require(
        not options.metric or any(label is not None for label in labels),
        "--metric acc needs reference responses, and these rows have none. Score them with --reward_funcs.",
    )
    results = Results(options) if options.has_validation or options.result_path else None
    with closing(results) if results else nullcontext():
        import_and_freeze_gc("swiftrl.commands.inference")
        from swiftrl.commands.inference import answer

        answer(options, replace(splits, train=[]), results)
    return 0
