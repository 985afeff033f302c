"""Flags of the commands that use a trained model: infer, export and deploy."""

from swiftrl.options.flag import DERIVED, flag, flag_group


@flag_group
class CheckpointFlags:
    """A checkpoint"""

    adapters: list[str] = flag([], "LoRA checkpoint folders, applied in this order. The first names the base model.")
    load_args: bool = flag(True, "Take the settings that are not given from the checkpoint's args.json.")


@flag_group
class BackendFlags:
    """The engine"""

    infer_backend: str = flag(
        DERIVED, "What runs the model. Default: transformers; for deploy, vllm if it is installed.",
        choices=("transformers", "vllm"), synonyms={"pt": "transformers"}, aliases=("sampler_engine",),
    )  # fmt: skip


@flag_group
class DecodingFlags:
    """Decoding"""

    max_new_tokens: int | None = flag(None, "Most new tokens. Default: 2048; for deploy, the server's.", least=1)
    temperature: float | None = flag(None, "0 is greedy. Default, here and below: the model's own setting.", least=0)
    top_k: int | None = flag(None, "Sample among the k likeliest tokens; -1 or 0 is off.", least=-1)
    top_p: float | None = flag(None, "Sample among the likeliest tokens with this probability.", above=0, most=1)
    min_p: float | None = flag(None, "Leave out tokens this many times as likely as the best.", least=0, most=1)
    repetition_penalty: float | None = flag(None, "Above 1, tokens already in the row become less likely.", above=0)


@flag_group
class GroupFlags:
    """Several completions"""

    num_generations: int = flag(1, "Completions per row. Above 1, a greedy model samples at temperature 1.", least=1)


@flag_group
class InferFlags:
    """Completions and their scores"""

    result_path: str | None = flag(None, "A JSONL file to start or resume. Default: see docs/after-training.md.")
    logprobs: bool = flag(False, "Also write each token's log-probability.")
    load_data_args: bool = flag(False, "Answer the rows that the checkpoint's run held out.")
    max_batch_size: int = flag(32, "transformers: completions sampled at once; at least one row's.", least=1)
    write_batch_size: int = flag(1000, "vllm: completions to sample, then score and write, at a time.", least=1)
    stream: bool | None = flag(None, "Show each completion as it is written. Default: in a chat.")
    pass_threshold: float = flag(1.0, "For pass@k, the score with which a completion passes.")


@flag_group
class DeployFlags:
    """Log-probabilities"""

    max_logprobs: int | None = flag(
        None, "vllm: most tokens whose log-probs a request may ask for. Default: 20.", least=1
    )


@flag_group
class QuantiseFlags:
    """A quantised export"""

    quant_method: str | None = flag(
        None,
        "The format; gptq and awq need --dataset.",
        choices=("bnb", "fp8", "gptq", "awq"),
        synonyms={"gptq_v2": "gptq"},
    )
    quant_bits: int | None = flag(None, "Bits a weight: 4 or 8.")
    group_size: int | None = flag(
        None, "gptq, awq: weights that share a scale. Default: 128, or the most that fits.", least=1
    )
    quant_n_samples: int = flag(256, "gptq, awq: rows to calibrate on.", least=1)


@flag_group
class ExportFlags:
    """Export"""

    merge_lora: bool = flag(False, "Merge the adapters into the base model. `swiftrl merge-lora` implies it.")
    output_dir: str = flag(
        DERIVED, "The folder to write. Default: the checkpoint's, with -merged, -ollama or the like."
    )
    exist_ok: bool = flag(False, "Replace the model in a folder, or on the hub, that exists already.")
    max_shard_size: str = flag("5GB", "Largest file of weights.")
    to_ollama: bool = flag(False, "Also write a Modelfile, from which `ollama create` imports the folder.")
    push_to_hub: bool = flag(False, "Upload the result to Hugging Face.")
    hub_model_id: str | None = flag(None, "Its name there, as owner/name.")
    hub_private_repo: bool = flag(False, "Make a new repository private.")
    commit_message: str = flag("Upload a model trained with swiftrl", "The upload's message.")
