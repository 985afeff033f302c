"""Flags about reading rows, and about turning them into tokens."""

from typing import Any

from swiftrl.options.flag import DERIVED, flag, flag_group


@flag_group
class DataFlags:
    """Data"""

    dataset: list[str] = flag([], "Files, folders or hub ids to train on, each as NAME[:subset][#rows]. Required.")
    val_dataset: list[str] = flag([], "The same, to evaluate on.")
    cached_dataset: list[str] = flag([], "Folders that ms-swift exported as cached data sets; added to --dataset.")
    cached_val_dataset: list[str] = flag([], "The same, added to --val_dataset.")
    split_dataset_ratio: float = flag(
        0.0, "Share of each data set to hold out, if there is no --val_dataset.", least=0, below=1
    )
    val_size: int = flag(0, "The same, as a number of rows of all data sets together.", least=0)
    interleave_prob: list[float] = flag([], "Draw each row from one --dataset, with these chances.", above=0)
    stopping_strategy: str = flag(
        "first_exhausted",
        "An epoch of such draws ends when one data set runs out, or, repeating rows, when all have.",
        choices=("first_exhausted", "all_exhausted"),
    )
    max_samples: int | None = flag(None, "Read only the first this many rows of each data set.", least=1)
    columns: dict[str, Any] = flag({}, """Rename columns before the format is recognised: '{"old": "new"}'.""")
    disable_auto_column_mapping: bool = flag(False, "Do not take `question` for `query`, `answer` for `response`, ...")
    dataset_encoding: str | None = flag(None, "Of text files, such as gb18030. Default: UTF-8, UTF-16 or UTF-32.")
    custom_dataset_info: list[str] = flag([], "JSON files that give data sets names, in ms-swift's format.")
    dataset_dir: str | None = flag(None, "A folder whose dataset_info.json does that, in LLaMA-Factory's format.")
    model_name: list[str] = flag([], "Fills {{NAME}} in the data: one value, or a Chinese and an English one.")
    model_author: list[str] = flag([], "Fills {{AUTHOR}} likewise.")
    strict: bool | None = flag(
        None, "True stops at the first malformed row, false never stops. Default: stop if over 10% are malformed."
    )
    dataset_shuffle: bool = flag(True, "Draw #rows and the held-out share at random, and shuffle the rows.")
    val_dataset_shuffle: bool = flag(False, "Draw #rows of --val_dataset at random.")
    data_seed: int = flag(42, "Seed for drawing, splitting and ordering rows.", least=0, below=2**32)
    dataset_num_proc: int = flag(1, "Processes that read and tokenise.", least=1)
    load_from_cache_file: bool = flag(
        False, "Keep what was read and tokenised on disk, and reuse it in later runs.", aliases=("enable_cache",)
    )
    streaming: bool = flag(False, "Read and tokenise training rows as they are needed. It needs --max_steps.")
    shuffle_buffer_size: int = flag(1000, "Rows that streaming shuffles among.", least=1)
    external_plugins: list[str] = flag([], "Python files to run first; they register rewards and data sets.")
    custom_register_path: list[str] = flag([], "More of them, under their older name.")


@flag_group
class TemplateFlags:
    """From rows to tokens"""

    chat_template: str | None = flag(
        None, "A Jinja file, or a model whose chat template to borrow. Default: the tokenizer's own."
    )
    template: str | None = flag(None, "Not applied: see --chat_template.")
    agent_template: str | None = flag(None, "The tool syntax, such as hermes. The run stops if the template's differs.")
    use_chat_template: bool = flag(DERIVED, "False joins the messages as plain text. Default: true; false for pt.")
    system: str | None = flag(
        None,
        "System prompt for rows that have none: text, or a file ending in .txt. '' is no system turn. "
        "Default: that of the checkpoint in --adapters or --model, or else the template's.",
    )
    enable_thinking: bool | None = flag(
        None,
        "The chat template's switch of that name. Default: false; true for a row that has reasoning, and for a "
        "checkpoint that was trained on such rows.",
    )
    preserve_thinking: bool | None = flag(
        None,
        "Keep the reasoning of earlier rounds. Default: true where those are learnt, or else as the template does.",
    )
    add_non_thinking_prefix: bool = flag(
        True,
        "Start a response that has no reasoning with the empty thinking block that its prompt will end with in use.",
    )
    response_prefix: str | None = flag(None, "GRPO: text that every completion is made to start with.")
    max_length: int | None = flag(
        None, "Most tokens in a row; for GRPO, in a prompt. Default: the model's context size.", least=2
    )
    truncation_strategy: str = flag(
        DERIVED,
        "For a longer row: delete it, cut its left or right end, split it into several, or shorten prompt and response "
        "in proportion. Default: delete; left for GRPO.",
        choices=("delete", "left", "right", "split", "proportional"),
    )
    loss_scale: str = flag(
        DERIVED,
        "Tokens to learn: every assistant turn (default), those after the last user turn (last_round), or all. "
        "Add +ignore_empty_think, +ignore_think_prefix, +hermes, +react, +qwen, +alpha_umi or +agentflan to weight "
        "them. Default: default for sft, all for pt, last_round for rlhf.",
    )
    packing: bool = flag(False, "Count rows that together fill --packing_length as one row of the batch.")
    packing_strategy: str = flag(
        "binpack", "Fill the packs as full as can be, or with rows in their order.", choices=("binpack", "sequential")
    )
    packing_length: int | None = flag(None, "Most tokens in such a pack. Default: --max_length.", least=2)


@flag_group
class PreviewFlags:
    """Preview"""

    output: str | None = flag(None, "Write the kept training rows to this new file, as `messages` JSONL.")
    samples: int = flag(2, "Rows to show.", least=0)
