"""The data sets that a trainer gets."""

from dataclasses import replace

from datasets import Dataset, IterableDataset

from swiftrl.commands.summary import data_line, notice_overlap
from swiftrl.console import notice
from swiftrl.data.encode import Encoder
from swiftrl.data.rows import MEDIA
from swiftrl.data.splits import Splits, read_splits, stats_of
from swiftrl.data.tokenised import Tokenised, packed, streamed, tokenise
from swiftrl.errors import require
from swiftrl.options.options import Options


def settle_packing(options: Options) -> Options:
    """Call it once --max_length is known. The methods that sample do not pack, since they count completions."""
    if not options.packing or options.spec.has_sampler:
        return replace(options, packing=False)
    length = options.packing_length or options.max_length
    require(length, "--packing needs a size, and the model states none. Add --max_length.")
    return replace(options, packing_length=length)


def training_sets(
    options: Options, splits: Splits, encoder: Encoder
) -> tuple[Dataset | IterableDataset, Tokenised | None, Tokenised, str]:
    """Return the training set, the validation set or None, the tokenised training rows, and a summary line."""
    train = tokenise(splits.train, encoder, options, splits.skipped, options.dataset_shuffle, mix=True)
    validation = tokenise(splits.validation, encoder, options, splits.skipped, False) if splits.validation else None
    notice_overlap(options, train, validation)
    capacity = options.packing_length if options.packing else None
    if options.streaming:
        train_set = streamed(splits, encoder, options, capacity)
    else:
        train_set = packed(train, capacity, options) if capacity else train.dataset
    if "desirable_weight" in options.spec.flags:
        _notice_imbalance(options, list(train.dataset["label"]))
    _check_size(options, len(train.dataset if options.streaming else train_set))
    summary = data_line(options, train, train_set, validation, splits.skipped, encoder.max_length)
    return train_set, validation, train, summary


def sft_flag(options: Options) -> str | None:
    """The flag that names rows for an SFT loss beside the method's own, if there is such a loss."""
    names = ["chord_sft_dataset", *["ptx_dataset"] * bool(options.ptx_coef)]
    return next((name for name in names if name in options.spec.flags and getattr(options, name)), None)


def mixed_in_rows(options: Options, splits: Splits, encoder: Encoder) -> Tokenised | None:
    """Tokenise and shuffle the rows of `sft_flag`. Those that are skipped are added to `splits.skipped`."""
    if not (flag := sft_flag(options)):
        return None
    is_pretraining = flag == "ptx_dataset"
    own = replace(
        options, command="sft", given=frozenset(), dataset=getattr(options, flag), val_dataset=[], val_size=0,
        split_dataset_ratio=0, streaming=False, columns={}, system=None if is_pretraining else options.system,
        max_samples=None, model_name=[], model_author=[], interleave_prob=[],
    )  # fmt: skip
    read = read_splits(own)
    location = stats_of(read.train).first_with(*MEDIA)
    require(not location, f"{location} has media, and --{flag} takes only text. Leave out such rows.")
    encoder = replace(encoder, loss_scale="default", truncation="split" if is_pretraining else "delete")
    rows = tokenise(read.train, encoder, own, read.skipped, True)
    splits.skipped.rows_read |= read.skipped.rows_read
    splits.skipped.add(read.skipped)
    return rows


def _check_size(options: Options, rows: int) -> None:
    if options.has_rewards:
        needed = options.generation_batch_size // options.num_generations
        require(
            rows >= needed,
            f"a rollout takes {needed} prompts, and the data has {rows}. Use a smaller batch, or repeat the rows "
            f"with --dataset NAME#{needed}.",
        )
    elif options.dataloader_drop_last:
        require(
            rows >= options.per_device_train_batch_size * options.loading_ranks,
            f"--dataloader_drop_last true would drop all {rows} rows. Leave it out, or use a smaller batch.",
        )


def _notice_imbalance(options: Options, labels: list[bool]) -> None:
    """KTO's authors advise weights under which both kinds of row count about equally."""
    good, bad = sum(labels), len(labels) - sum(labels)
    if not good or not bad:
        notice(f"every row is labelled {'true' if good else 'false'}. KTO works best with both kinds.")
    elif not bad / 2 <= good * options.desirable_weight / (options.undesirable_weight or 1e-9) <= 2 * bad:
        notice(
            f"{good:,} rows are desirable and {bad:,} are not. To balance them, use --desirable_weight "
            f"{bad / good:.2g} --undesirable_weight 1."
        )
