"""From infer's checked options and rows to a chat, or to a file of completions and its summary."""

import math
from contextlib import ExitStack
from dataclasses import replace

import torch

from swiftrl import outcome
from swiftrl.commands.agents import describe, environment_rewards, open_episode_loop
from swiftrl.commands.aux_models import AuxModels
from swiftrl.commands.encoding import open_encoder
from swiftrl.commands.engine import check_engine, context_needed
from swiftrl.console import quoted, say
from swiftrl.data.loaded import LoadRows, without_media
from swiftrl.data.rows import MEDIA
from swiftrl.data.splits import Splits, stats_of
from swiftrl.data.tokenised import tokenise
from swiftrl.errors import require
from swiftrl.inference.batch import BatchInference
from swiftrl.inference.chat import Chat
from swiftrl.inference.generate import choose_decoding, open_generator
from swiftrl.inference.results import Results
from swiftrl.model.device import avoid_cudnn_attention, choose_precision, computes_bfloat16, device_name
from swiftrl.model.score_head import has_score_head
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.rewards.pool import Pool
from swiftrl.rewards.reward_models import open_reward_models
from swiftrl.rewards.scorer import Scorer
from swiftrl.rewards.scoring import Scoring
from swiftrl.rewards.worker import InProcessWorker

MAX_NUM_SEQS = 256  # completions that vLLM decodes at once, unless --vllm_max_num_seqs is given
CHAT_CONTEXT = 8192  # vLLM's context in a chat; its KV cache must hold all of it


def answer(options: Options, splits: Splits, results: Results | None) -> None:
    options, source, encoder = open_encoder(options, splits)
    require(
        not has_score_head(options, source), "that is a reward model, which writes no text. Pass it as --reward_model."
    )
    options = _settle(options, source)
    stats = stats_of(splits.validation)
    options, episode_loop = open_episode_loop(options, encoder, stats.columns)
    rows = tokenise(splits.validation, encoder, options, splits.skipped, False).dataset if splits.validation else None
    if options.use_vllm:
        for_chat = options.vllm_max_model_len or min(source.context_size, CHAT_CONTEXT)
        options = replace(
            options,
            generation_batch_size=MAX_NUM_SEQS if rows else 1,
            planned_share=0.7 if options.reward_model else 0.9,  # reward models share the GPU
            vllm_max_model_len=context_needed(options, source, [rows]) if rows else for_chat,
        )
    _announce(options, len(rows) if rows else 0, splits)
    if episode_loop:
        say(describe(episode_loop))
    image = None
    load: LoadRows = without_media
    if source.multimodal and (not rows or stats.first_with(*MEDIA)):
        from swiftrl.data.media.loader import MediaLoader

        image, load = source.multimodal.probe("videos" in stats.traits), MediaLoader(source.multimodal.processing, [])
    with ExitStack() as closing:
        if episode_loop:
            closing.callback(episode_loop.close)
        columns = {"--val_dataset": stats.columns}
        pool = Pool.of(options, source.tokenizer, columns)
        closing.callback(pool.close, 5)
        aux_models = AuxModels(open_reward_models(options), None, None, None)
        rewards, _ = aux_models.rewards(options, torch.device("cpu" if options.use_cpu else "cuda"))
        rewards += environment_rewards(options)
        scoring = Scoring(pool, Pool([InProcessWorker(Scorer(rewards, columns))], pool.skips, math.inf))
        generator = open_generator(options, source, image)
        closing.callback(generator.close)
        if not (rows and results):
            context = (options.vllm_max_model_len or 0) if options.use_vllm else source.context_size
            limit = min(encoder.max_length, context - min(options.max_completion_length, context // 4))
            Chat(generator, replace(encoder, max_length=limit, truncation="delete"), load, results).run()
            return outcome.tell(folder=results.path.parent if results else ".", metrics={})
        scores = BatchInference(generator, scoring, results, load, episode_loop).run(rows)
    say("\n".join([f"\nMean +/- standard error over {len(rows):,} rows:", *scores.lines()]))
    scoring.report_totals()
    say(f"Completions: {results.path}")
    outcome.tell(folder=results.path.parent, metrics=scores.metrics())


def _settle(options: Options, source: ModelSource) -> Options:
    """Choose the device, dtype and decoding. A dtype restored from args.json yields to what the device supports."""
    options = replace(options, use_cpu=options.use_cpu or not torch.cuda.is_available())
    if not options.use_cpu:
        avoid_cudnn_attention()
    stored = options.torch_dtype or source.config.dtype
    if "torch_dtype" not in options.given:
        options = replace(options, torch_dtype=None)
    options = choose_precision(options, stored, computes_bfloat16(options.use_cpu))
    options = choose_decoding(options, source)
    check_engine(options, source, {})
    return options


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
