"""Flags about scoring what a model writes: during training, on benchmarks, and to choose the best completions."""

from typing import Any

from swiftrl.options.flag import DERIVED, flag, flag_group


@flag_group
class MetricFlags:
    """Scores against the data's responses"""

    metric: str | None = flag(
        None,
        "acc is the share of exact matches; rouge is ROUGE and BLEU. "
        "Default: none; with --predict_with_generate and no reward, rouge.",
        choices=("acc", "rouge"), aliases=("eval_metric",), synonyms={"nlg": "rouge"},
    )  # fmt: skip
    do_predict: bool = flag(
        False, "At the end, write generated_predictions.jsonl and predict_results.json, as LLaMA-Factory does."
    )


@flag_group
class PredictFlags:
    """Generation during evaluation"""

    predict_with_generate: bool = flag(
        False, "Each evaluation also answers the held-out prompts, greedily unless --temperature is given."
    )
    eval_use_evalscope: bool = flag(False, "Each evaluation also runs the benchmarks in --eval_dataset.")


@flag_group
class BenchmarkFlags:
    """Benchmarks, through EvalScope"""

    eval_dataset: list[str] = flag([], "EvalScope's names of benchmarks, such as gsm8k.")
    eval_limit: int | None = flag(None, "Ask only this many questions of each subset.", least=1)
    eval_dataset_args: dict[str, Any] = flag({}, "EvalScope's settings for each benchmark, such as its `local_path`.")
    eval_generation_config: dict[str, Any] = flag({}, """Settings of its requests, such as '{"max_tokens": 256}'.""")
    eval_num_proc: int = flag(32, "Questions that are answered at once.", least=1)
    extra_eval_args: dict[str, Any] = flag({}, """Further options of `evalscope eval`, such as '{"repeats": 4}'.""")


@flag_group
class EvalFlags:
    """Where benchmarks run"""

    eval_output_dir: str = flag("eval_output", "Each run gets a new folder in this one.")
    eval_url: str | None = flag(None, "Ask this OpenAI API, such as http://127.0.0.1:8000/v1, and load no model.")


@flag_group
class SampleFlags:
    """Choosing the best completions"""

    output_dir: str = flag(DERIVED, "The folder to write to. Default: sample_output.")
    output_file: str | None = flag(None, "The name of the new JSONL file there. Default: the time.")
    override_exist_file: bool = flag(False, "Replace that file if it exists.")
    output_format: str = flag(
        DERIVED,
        "dpo adds the worst completion as `rejected_response`, and so leaves out rows whose completions all score "
        "alike. Default: dpo; sft without a reward.",
        choices=("sft", "dpo"),
    )
    n_best_to_keep: int = flag(5, "Most completions to keep for a row. Without a reward, all are kept.", least=1)
    reward_threshold: float | None = flag(
        0.0, "Keep only completions whose reward is above this. None is no limit.", aliases=("prm_threshold",)
    )
    easy_query_threshold: float | None = flag(
        None, "Leave out a row if at least this share of its completions is above that.", above=0, most=1
    )
    orm_model: str | None = flag(None, "A further reward or reward model. Its `solution` is the data's response.")
    prm_model: str | None = flag(None, "A further reward model.")
    num_sampling_batch_size: int | None = flag(None, "Rows to sample at once. Default: by the engine.", least=1)
    num_sampling_batches: int | None = flag(None, "Stop after this many rows times the flag above.", least=1)
    data_range: list[int] = flag([], "I N: sample only part I of N equal parts of the rows, counted from 0.", least=0)


@flag_group
class CandidateFlags:
    """Candidates"""

    num_generations: int = flag(
        64, "Completions to choose from, for a row.", least=1, aliases=("num_return_sequences",)
    )


@flag_group
class CompareFlags:
    """The comparison"""

    output_dir: str = flag(DERIVED, "The folder for the page and both sets of completions. Default: in result/compare.")
