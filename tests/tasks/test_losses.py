"""Each task's loss and gradients against the plain computation, however the step is split."""

import copy
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import get_peft_model

from tests import tiny
from tests.distributed.outcomes import TRAINING
from tests.distributed.test_zero import ZERO2, ZERO3
from tests.running import argv, assert_close, build, logged, on_ranks, record, weights
from tests.tasks import plain
from tests.tasks.cases import CASES, ROWS
from tests.tasks.models import queries
from tests.vision.compare import Start

STEP = f"--per_device_train_batch_size 2 --gradient_accumulation_steps {ROWS // 2} --max_steps 1"
SPLIT = "--max_tokens_per_micro_batch 60"


def plain_model(trainer, folder, state):
    options, config = trainer.options, copy.deepcopy(trainer.runner.source.config)
    auto = trainer.runner.source.auto_class
    if options.spec.has_score_head:
        auto, config.pad_token_id = hf.AutoModelForSequenceClassification, 1
    model = auto.from_pretrained(folder, config=config, attn_implementation="eager")
    if options.has_adapters:
        model = get_peft_model(model, copy.deepcopy(trainer.model.peft_config["default"]))
    assert not model.load_state_dict(state, strict=False).missing_keys
    return model


@pytest.mark.parametrize(
    ("name", "family", "flags"),
    [
        *((name, "qwen2", SPLIT) for name in CASES),
        ("infonce", "qwen2", "--max_tokens_per_micro_batch 4096"),
        ("infonce", "hybrid", f"{SPLIT} --gradient_checkpointing true"),
        ("infonce", "llama", f"{SPLIT} --tuner_type full"),
        ("single", "llama", "--tuner_type full --padding_free false"),
        ("generative", "llama", "--tuner_type full"),
        ("single", "bert", SPLIT),
        ("multi", "modernbert", SPLIT),
        ("regression", "roberta", "--tuner_type full"),
        ("infonce", "bert", SPLIT),
        ("infonce", "roberta", "--tuner_type full --pooling cls"),
        ("listwise", "bert", f"{SPLIT} --tuner_type full --gradient_checkpointing true"),
        ("pointwise", "roberta", ""),
    ],
)
def test_the_loss_and_gradients_are_the_plain_ones(name, family, flags, any_folder):
    case, folder, start = CASES[name], any_folder(family), Start()
    trainer = build(
        argv("sft", folder, tiny.write_jsonl(Path("rows.jsonl"), case.rows), f"{STEP} {case.words} {flags}")
    )
    trainer.add_callback(start)
    ours = record(trainer)
    assert trainer.runner.mode.packed == (not trainer.runner.source.is_encoder and "padding_free" not in flags)

    model, tokenizer = plain_model(trainer, folder, start.weights), hf.AutoTokenizer.from_pretrained(folder)
    outputs = [plain.row_outputs(model, tokenizer, case.task, row, trainer.options.pooling) for row in case.rows]
    loss = case.loss(outputs, case.rows)
    loss.backward()
    assert ours.losses[0] == pytest.approx(loss.item(), rel=1e-4)
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    largest = max(gradient.norm() for gradient in expected.values())
    assert largest > 1e-3 and expected.keys() == ours.gradients[0].keys()
    for key, gradient in expected.items():
        if gradient.norm() > 1e-4 * largest:  # a key's bias has no gradient in exact arithmetic
            assert_close(ours.gradients[0][key], gradient, key)


@pytest.mark.parametrize("family", ["qwen2", "bert"])
def test_both_passes_of_in_batch_negatives_drop_out_alike(family, any_folder):
    rows = tiny.write_jsonl(Path("rows.jsonl"), queries(ROWS))
    flags = f"{STEP} {SPLIT} --task_type embedding --lora_dropout 0.5 --system '{'the cat sat ' * 4}'"
    trainer, seen = build(argv("sft", any_folder(family), rows, flags)), []
    forward = trainer.method.forward
    trainer.method.forward = lambda *args: seen.append(forward(*args)) or seen[-1]
    record(trainer)
    outputs = [each.values["outputs"] for each in seen]
    first, second = (torch.cat([x for x in outputs if x.requires_grad == grad]) for grad in (False, True))
    assert len(outputs) > 4
    assert_close(first, second.detach())
    with torch.no_grad():
        assert (forward(trainer.model.eval(), seen[-1].batch, []).values["outputs"] - outputs[-1]).norm() > 1e-3


def test_a_query_is_computed_once_and_documents_are_drawn_anew(model_folder):
    row = queries(1, "assistant", negatives=lambda index: 12, positives=3)[0]
    row["messages"] = tiny.chat("the cat sat on the mat " * 20)
    flags = "--task_type reranker --max_steps 3 --gradient_accumulation_steps 1 --max_positive_samples 2"
    trainer, drawn = build(argv("sft", model_folder(), tiny.write_jsonl(Path("rows.jsonl"), [row]), flags)), []
    prepare = trainer.method.prepare
    trainer.method.prepare = lambda step: drawn.append(prepare(step)) or drawn[-1]
    steps = record(trainer)
    units = [unit for (of_step,) in drawn for unit in of_step]
    assert [len(set(unit.inputs.keys)) for unit in units] == [8] * 6 and len({u.inputs.keys for u in units}) == 6
    query = units[0].sequences[0].prompt_length
    documents = sum(len(each.ids) - query for unit in units for each in unit.sequences)
    assert query > 120 and sum(steps.trained_tokens) <= 3 * (query + 2) + documents


def test_an_embedding_draws_its_positive_and_fills_up_its_negatives(model_folder):
    rows = tiny.write_jsonl(Path("rows.jsonl"), queries(1, negatives=lambda index: 2, positives=3))
    flags = f"--task_type embedding --max_steps 8 --infonce_hard_negatives 4 --val_dataset {rows}"
    trainer, drawn = build(argv("sft", model_folder(), rows, flags)), []
    prepare = trainer.method.prepare
    trainer.method.prepare = lambda step: drawn.append(prepare(step)) or drawn[-1]
    trainer.train()
    keys = [unit.inputs.keys for ((unit,),) in drawn]
    assert {len(each) for each in keys} == {6} and len({key for each in keys for key in each[2:]}) == 2
    assert len({each[1] for each in keys}) > 1 and trainer.evaluate()["eval_loss"] > 0


def trained(words):
    trainer = build(words)
    tiny.perturb(trainer.model)
    trainer.train()
    folder = Path(trainer.args.output_dir).resolve()
    names = ("loss", "grad_norm", "eval_loss", "eval_mrr", "eval_acc")
    return {name: logged(folder, name) for name in names}, folder / "checkpoint-3"


def test_two_ranks_train_as_one_process(any_folder, tmp_path):
    cases = [
        ("infonce", "qwen2", "", SPLIT),
        ("infonce", "qwen2", "", "--max_tokens_per_micro_batch 4096"),
        ("infonce", "llama", ZERO3, f"{SPLIT} --tuner_type full"),
        ("masked", "bert", ZERO2, SPLIT),
        ("online", "qwen2", "--fsdp fsdp2", SPLIT),
        ("mrl", "qwen2", "--sequence_parallel_size 2 --per_device_train_batch_size 8", SPLIT),
        ("single", "bert", ZERO3, "--tuner_type full"),
        ("multi", "qwen2", ZERO3, ""),
        ("pointwise", "bert", "", "--tuner_type full"),
        ("listwise", "qwen2", "", "--tuner_type full"),
        ("generative", "qwen2", ZERO3, "--tuner_type full"),
    ]

    def words(name, family, layout, flags, size):
        rows = tiny.write_jsonl(tmp_path / f"{name}.jsonl", CASES[name].rows)
        batch = f"--per_device_train_batch_size {size} --gradient_accumulation_steps 1 --val_dataset {rows}#7"
        own = f"{TRAINING} --learning_rate 0.02 --eval_steps 3 {batch} {CASES[name].words} {flags} {layout}"
        return argv("sft", any_folder(family), rows, own)

    (results, _), _ = on_ranks(trained, [words(*case, ROWS // 2) for case in cases], tmp_path)
    for (name, family, layout, flags), (logs, checkpoint) in zip(cases, results, strict=True):
        expected, own = trained(words(name, family, "", flags, ROWS))
        assert logs["eval_loss"] and min(expected["grad_norm"]) > 1e-3
        for metric, values in expected.items():
            assert_close(logs[metric], values, (name, layout, metric))
        for key, weight in weights(own).items():
            assert_close(weights(checkpoint)[key], weight, (name, layout, key))
