"""The held-out rows as prompts, for --predict_with_generate."""

from dataclasses import replace

from swiftrl.console import notice
from swiftrl.data.encode import Encoder, Example
from swiftrl.data.rows import RESPONSE_ROLES, BadRow, for_method
from swiftrl.data.skipped import Skip, Skipped
from swiftrl.data.splits import Splits, labels_of
from swiftrl.errors import require
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.rollout.completions import context_size


def prompt_encoder(options: Options, source: ModelSource, encoder: Encoder) -> Encoder:
    """It renders prompts as infer will for this run's checkpoints, and cuts none."""
    thinks = options.trained_on_reasoning or None if encoder.enable_thinking is None else encoder.enable_thinking
    limit = context_size(options, source) - 1
    return replace(encoder, max_length=limit, is_at_context=True, truncation="delete", enable_thinking=thinks)


def held_out_prompts(splits: Splits, encoder: Encoder) -> tuple[list[Example], list[str]]:
    """Each row without its last response, which becomes its `labels`; and the label of each one's data set."""
    prompts, labels, skipped = [], [], Skipped(False)
    for label, selection in zip(labels_of(splits.validation), splits.validation, strict=True):
        for row in selection.rows():
            last = row.messages[-1]
            is_right = last["role"] in RESPONSE_ROLES and row.fields.get("label") is not False
            columns = {"labels": last["content"] if is_right else None} | row.columns
            try:
                prompts += encoder.encode(for_method(replace(row, columns=columns), "infer"), "infer")
                labels.append(label)
            except BadRow as problem:
                skipped.add([Skip.of(row.file, row.line, problem)])
    require(prompts, f"--predict_with_generate has no held-out prompt to answer:\n{skipped.reasons()}\nLeave it out.")
    if skipped:
        notice(f"--predict_with_generate leaves out {len(skipped):,} held-out rows:\n{skipped.reasons()}")
    return prompts, labels
