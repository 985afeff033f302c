"""From checked options and rows to a chat, to a file of completions and its summary, or to benchmark scores."""

import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import PartialState
from datasets import Dataset
from tqdm import tqdm

from swiftrl.commands.agents import describe, open_episode_loop
from swiftrl.commands.aux_models import AuxModels
from swiftrl.commands.encoding import open_encoder
from swiftrl.commands.engine import check_engine, context_needed
from swiftrl.console import is_first_rank, quoted, say
from swiftrl.data.encode import Encoder
from swiftrl.data.loaded import LoadRows, without_media
from swiftrl.data.media.inputs import Prompt
from swiftrl.data.rows import MEDIA
from swiftrl.data.skipped import Skipped
from swiftrl.data.splits import Splits, stats_of
from swiftrl.data.tokenised import tokenise
from swiftrl.distributed.mesh import Mesh
from swiftrl.errors import Stopped, require
from swiftrl.inference import evalscope
from swiftrl.inference.batch import BatchInference
from swiftrl.inference.benchmarks import run_benchmarks
from swiftrl.inference.chat import Chat
from swiftrl.inference.endpoint import Responder
from swiftrl.inference.engines import Engines
from swiftrl.inference.generate import choose_decoding
from swiftrl.inference.records import write_predictions
from swiftrl.inference.results import Metrics, Results
from swiftrl.inference.scores import flat_metrics, scores_by_set
from swiftrl.model.device import avoid_cudnn_attention, choose_precision, computes_bfloat16, device_name
from swiftrl.model.score_head import has_score_head
from swiftrl.model.source import ModelSource
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.rewards.pool import Pool
from swiftrl.rewards.reward_models import open_reward_models
from swiftrl.runs.context import StopTraining
from swiftrl.runs.recorder import duration

MAX_NUM_SEQS = 256  # completions that vLLM decodes at once, unless --vllm_max_num_seqs is given
LINE_SECONDS = 60  # between two lines of progress, where there is no bar
CHAT_CONTEXT = 8192  # vLLM's context in a chat or a benchmark; its KV cache must hold all of it

IN_A_CHAT = ("images", "audios")  # the media that the parity check tries, where no rows say which will come


def answer(options: Options, splits: Splits, results: Results | None, engines: Engines) -> dict[str, float]:
    """Answer the validation rows, and return the summary. Without rows, chat."""
    options, source, encoder, mesh = _open(options, splits)
    stats = stats_of(splits.validation)
    options, episode_loop = open_episode_loop(options, encoder, stats.columns)
    rows, labels = _rows(options, splits, encoder) if splits.validation else (None, [])
    options = _sized_for_vllm(options, source, rows, MAX_NUM_SEQS if rows else 1)
    _announce(options, len(labels), splits)
    if episode_loop:
        say(describe(episode_loop))
    image, load = _media(source, stats.traits.keys() & MEDIA if rows else IN_A_CHAT)
    if not rows:
        context = (options.vllm_max_model_len or 0) if options.use_vllm else source.context_size
        limit = min(encoder.max_length, context - min(options.max_completion_length, context // 4))
        chat_encoder = replace(encoder, max_length=limit, truncation="delete")
        Chat(engines.open(options, source, image), chat_encoder, load, results).run()
        return {}
    with ExitStack() as closing:
        if episode_loop:
            closing.callback(episode_loop.close)
        columns = {"--dataset" if options.command == "sample" else "--val_dataset": stats.columns}
        pool = Pool.of(options, source.tokenizer, columns)
        closing.callback(pool.close, 5)
        device = torch.device("cpu" if options.use_cpu else "cuda")
        rewards = AuxModels(open_reward_models(options), None, None, None).rewards(options, pool, columns, device)
        generator = engines.open(options, source, image)
        inference = BatchInference(
            generator, rewards, load, mesh, episode_loop, results.add if results else lambda _: None
        )
        metrics = _run(inference, rows, labels, results)
    passable = [*(f"rewards/{label}" for label in rewards.scoring.labels), "acc"]
    scores = scores_by_set(metrics, labels, options.pass_threshold, passable)
    say("\n".join([f"\nMean +/- standard error over {len(rows):,} rows:", *scores[""].lines()]))
    for label in list(scores)[1:]:
        say("\n".join([f"{label}, {labels.count(label):,} rows:", *scores[label].lines()]))
    rewards.scoring.report_totals()
    if options.do_predict and results:
        prompts = (row for row in rows for _ in range(options.num_generations))
        write_predictions(results.path.parent, prompts, results.records(), flat_metrics(scores), source.tokenizer)
    return flat_metrics(scores)


def with_one_context(sides: list[Options], splits: list[Splits]) -> list[Options]:
    """vLLM starts once for all the models, so its context must fit the longest prompt of any."""
    needed = []
    for options, rows in zip(sides, splits, strict=True):
        options, source, encoder, _ = _open(options, rows)
        needed.append(context_needed(options, source, [_rows(options, rows, encoder)[0]]))
    return [replace(options, vllm_max_model_len=max(needed)) for options in sides]


def benchmark(options: Options, engines: Engines, folder: Path) -> dict[str, float]:
    splits = Splits([], [], Skipped(None))
    options, source, encoder, mesh = _open(options, splits)
    options = _sized_for_vllm(options, source, None, MAX_NUM_SEQS)
    _announce(options, 0, splits)
    say(f"Log      {folder / evalscope.LOG}")
    image, load = _media(source, IN_A_CHAT)
    limit = min(encoder.max_length, (options.vllm_max_model_len or source.context_size) - 1)
    responder = Responder(engines.open(options, source, image), replace(encoder, max_length=limit), load, mesh)
    return run_benchmarks(responder, Path(options.model).name or "model", folder)


def _run(inference: BatchInference, rows: Dataset, labels: list[str], results: Results | None) -> Metrics:
    options = inference.generator.options
    metrics = list(inference.mesh.gather(results.metrics if results else [])[0])
    done, size = len(metrics) // options.num_generations, options.num_generations
    hidden = None if is_first_rank() and not options.stream else True
    started = last_line = time.monotonic()
    try:
        with tqdm(total=len(rows), initial=done, unit="row", dynamic_ncols=True, disable=hidden) as bar:
            for records, scores in inference.batches(rows, labels, done):
                metrics += scores
                if results:
                    results.add(records, scores)
                bar.update(len(records) // size)
                count, now = len(metrics) // size, time.monotonic()
                if bar.disable and not options.stream and now - last_line > LINE_SECONDS and count < len(rows):
                    left, last_line = (now - started) * (len(rows) - count) / (count - done), now
                    say(f"row {count:,}/{len(rows):,}  | {duration(left)} left")
    except StopTraining as reason:
        path = inference.mesh.gather(results and results.path)[0]
        raise Stopped(2, f"error: {reason}\nThe completions so far are in {path}. The same command resumes.") from None
    return metrics[: len(rows) * size]


def _open(options: Options, splits: Splits) -> tuple[Options, ModelSource, Encoder, Mesh]:
    """Choose the device, dtype and decoding. A dtype restored from args.json yields to what the device supports."""
    options = replace(options, use_cpu=options.use_cpu or not torch.cuda.is_available())
    if options.world_size > 1:
        require(
            options.use_cpu or torch.cuda.device_count() >= environment.ranks_a_node(),
            f"{environment.ranks_a_node()} processes need as many GPUs. Lower NPROC_PER_NODE, or show more of them.",
        )
        # This starts the process group. A rank may wait long for another's batch.
        backend, timeout = "gloo" if options.use_cpu else None, timedelta(seconds=options.ddp_timeout)
        PartialState(cpu=options.use_cpu, backend=backend, timeout=timeout)
    options, source, encoder = open_encoder(options, splits)
    require(
        not has_score_head(options, source), "that is a reward model, which writes no text. Pass it as --reward_model."
    )
    if not options.use_cpu:
        avoid_cudnn_attention()
    stored = options.torch_dtype or source.config.dtype
    if "torch_dtype" not in options.given:
        options = replace(options, torch_dtype=None)
    options = choose_precision(options, stored, computes_bfloat16(options.use_cpu))
    options = choose_decoding(options, source)
    check_engine(options, source, {})
    return options, source, encoder, Mesh.of_all_ranks() if options.world_size > 1 else Mesh()


def _rows(options: Options, splits: Splits, encoder: Encoder) -> tuple[Dataset, list[str]]:
    """The prompts, and the label of each one's data set."""
    tokenised = tokenise(splits.validation, encoder, options, splits.skipped, False)
    labels = [label for label, size in tokenised.set_sizes.items() for _ in range(size)]
    part, parts = options.data_range or (0, 1)
    kept = range(len(labels) * part // parts, len(labels) * (part + 1) // parts)
    if options.num_sampling_batches:
        kept = kept[: options.num_sampling_batches * (options.num_sampling_batch_size or 1)]
    require(kept, f"--data_range {part} {parts} leaves none of the {len(labels)} rows. Use fewer parts.")
    return tokenised.dataset.select(kept), labels[kept.start : kept.stop]


def _sized_for_vllm(options: Options, source: ModelSource, rows: Dataset | None, at_once: int) -> Options:
    if not options.use_vllm:
        return options
    open_ended = options.vllm_max_model_len or min(source.context_size, CHAT_CONTEXT)
    return replace(
        options,
        generation_batch_size=at_once * options.world_size,
        planned_share=0.7 if options.reward_model else 0.9,  # reward models share the GPU
        vllm_max_model_len=context_needed(options, source, [rows]) if rows else open_ended,
    )


def _media(source: ModelSource, columns: Collection[str]) -> tuple[Prompt | None, LoadRows]:
    """An image for the parity check, and what decodes the prompts' media."""
    if not (source.multimodal and columns):
        return None, without_media
    from swiftrl.data.media.loader import MediaLoader

    return source.multimodal.probe(columns), MediaLoader(source.multimodal.processing, [])


def _announce(options: Options, rows: int, splits: Splits) -> None:
    bits = f", from {options.quant_bits}-bit weights" if options.quant_method else ""
    say(f"Model    {' + '.join([options.model, *options.adapters])}")
    say(f"Device   {device_name(options)}, {options.torch_dtype}{bits}")
    filters = {"top_k": options.top_k > 0, "top_p": options.top_p < 1, "min_p": options.min_p > 0}
    sampling = [f"temperature {options.temperature}"]
    sampling += [f"{name} {getattr(options, name)}" for name, is_on in filters.items() if is_on]
    words = ["vLLM" if options.use_vllm else "built-in", *(sampling if options.temperature else ["greedy"])]
    if options.repetition_penalty != 1:
        words.append(f"repetition_penalty {options.repetition_penalty}")
    say(f"Sampler  {', '.join(words)}, up to {options.max_completion_length:,} tokens")
    if options.system:
        say(f"System   {quoted(options.system)}")
    if rows:
        skipped = f", {len(splits.skipped):,} skipped:\n{splits.skipped.reasons()}" if splits.skipped else ""
        each = f", {options.num_generations} completions each" if options.num_generations > 1 else ""
        say(f"Data     {rows:,} rows{each}{skipped}")
