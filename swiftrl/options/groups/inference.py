"""Flags of the commands that use a trained model: infer, export and deploy."""

from swiftrl.options.flag import DERIVED, flag, topic


@topic
class CheckpointFlags:
    """A checkpoint"""

    adapters: list[str] = flag([], "LoRA checkpoint folders, applied in this order. The first names the base model.")
    load_args: bool = flag(True, "Take the settings that are not given from the checkpoint's args.json.")


@topic
class BackendFlags:
    """The engine"""

    infer_backend: str = flag(
        DERIVED, "What runs the model. Default: transformers; for deploy, vllm if it is installed.",
        choices=("transformers", "vllm"), synonyms={"pt": "transformers"},
    )  # fmt: skip


@topic
class DecodingFlags:
    """Decoding"""

    max_new_tokens: int | None = flag(None, "Most tokens in a reply. Default: 2048; for deploy, the server's.", least=1)
    temperature: float | None = flag(None, "0 is greedy. Default, here and below: the model's own setting.", least=0)
    top_k: int | None = flag(None, "Sample among the k likeliest tokens; -1 or 0 is off.", least=-1)
    top_p: float | None = flag(None, "Sample among the likeliest tokens with this probability.", above=0, most=1)
    min_p: float | None = flag(None, "Leave out tokens this many times as likely as the best.", least=0, most=1)
    repetition_penalty: float | None = flag(None, "Above 1, tokens already in the row become less likely.", above=0)


@topic
class GroupFlags:
    """Several replies"""

    num_generations: int = flag(1, "Replies to each row. Above 1, a greedy model samples at temperature 1.", least=1)


@topic
class InferFlags:
    """Replies and their scores"""

    result_path: str | None = flag(None, "A new JSONL file for the replies. Default: see docs/after-training.md.")
    load_data_args: bool = flag(False, "Answer the rows that the checkpoint's run held out.")
    max_batch_size: int = flag(32, "transformers: replies sampled at once; at least one row's.", least=1)
    write_batch_size: int = flag(1000, "vllm: replies sampled before they are scored and written.", least=1)
    stream: bool | None = flag(None, "Show each reply as it is written. Default: in a chat.")
    metric: str | None = flag(None, "Also score the share of replies that equal the data's own.", choices=("acc",))
    pass_threshold: float = flag(1.0, "For pass@k, the score with which a reply passes.")


@topic
class ExportFlags:
    """Export"""

    merge_lora: bool = flag(False, "Merge the adapters into the base model. `swiftrl merge-lora` implies it.")
    output_dir: str = flag(DERIVED, "The folder to write. Default: the checkpoint's, with -merged after it.")
    exist_ok: bool = flag(False, "Replace the model in a folder, or on the hub, that exists already.")
    max_shard_size: str = flag("5GB", "Largest file of weights.")
    push_to_hub: bool = flag(False, "Upload the result to Hugging Face.")
    hub_model_id: str | None = flag(None, "Its name there, as owner/name.")
    hub_private_repo: bool = flag(False, "Make a new repository private.")
    commit_message: str = flag("Upload a model trained with swiftrl", "The upload's message.")
