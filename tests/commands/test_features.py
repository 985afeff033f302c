"""Flags that change a run, each against a plain computation of what it should do."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from peft import PeftModel
from torch.nn.utils.rnn import pad_sequence

from swiftrl.cli import main
from swiftrl.data.encode import Encoder
from tests import tiny
from tests.conftest import ROOT
from tests.running import argv, assert_close, assert_same_steps, build, logged, record, weights

ROWS = tiny.rows(12)


@pytest.fixture
def trainer(model_folder, tmp_path):
    def trainer(method, flags, family="llama", rows=ROWS):
        data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
        return build(
            argv(
                method,
                model_folder(family),
                data,
                f"--per_device_train_batch_size 4 --gradient_accumulation_steps 1 --max_steps 1 {flags}",
            )
        )

    return trainer


def log_probs(model, example):
    """Of every next token of a row, and whether each is learnt."""
    ids = torch.tensor(example["input_ids"])
    return (
        model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1),
        ids[1:],
        torch.tensor(example["labels"][1:]) != -100,
    )


def first_step(built, token_loss):
    """The recorded step, and the loss of its rows by `token_loss`, whose gradients are checked on the way."""
    built.args.learning_rate = 0.0
    steps, losses = record(built), []
    for example in built.train_dataset.select(range(4)):
        scores, targets, learnt = log_probs(built.model, example)
        losses.append(token_loss(scores, scores.gather(1, targets[:, None])[:, 0], example)[learnt])
    torch.cat(losses).mean().backward()
    assert_close(steps.losses[0], torch.cat(losses).mean().item())
    for name, parameter in built.model.named_parameters():
        if parameter.requires_grad:
            assert_close(steps.gradients[0][name], parameter.grad, name)
    return steps


def test_weighted_tokens(trainer):
    rows = [
        {"messages": tiny.chat(f"{n}", f"Thought: hm Action: {'go ' * n} Observation: no")} for n in range(3)
    ] + ROWS[:1]
    built = trainer("sft", "--loss_scale react --max_tokens_per_micro_batch 90", rows=rows)
    assert set(built.train_dataset[0]["weights"]) == {0, 1, 2}
    first_step(built, lambda _, own, example: -own * torch.tensor(example["weights"][1:] or [1.0]))


def test_dft_and_label_smoothing(trainer):
    first_step(trainer("sft", "--enable_dft_loss"), lambda _, own, example: -own * own.exp().detach())
    built = trainer("sft", "--label_smoothing_factor 0.2 --max_tokens_per_micro_batch 60")
    first_step(built, lambda scores, own, example: -0.8 * own - 0.2 * scores.mean(-1))


@pytest.mark.parametrize(
    ("flags", "trained", "untrained"),
    [
        ("--use_dora", "lora_magnitude_vector", "lm_head"),
        ("--use_rslora --target_regex '.*0.mlp.(up|down)_proj'", "0.mlp.up_proj", "layers.1"),
        ("--modules_to_save lm_head all-norm", "lm_head.modules_to_save", "embed_tokens"),
        ("--target_modules all-linear all-embedding --lora_bias all", "lora_embedding_A", "lm_head"),
        ("--tuner_type full --freeze_parameters_ratio 1 --trainable_parameters model.norm", "model.norm", "layers"),
        ("--tuner_type full --freeze_parameters model.embed --freeze_parameters_regex 'mlp'", "lm_head", "mlp"),
        ("--tuner_type full --trainable_layers 1", "layers.1.", "layers.0."),
    ],
)
def test_tuners(flags, trained, untrained, trainer):
    names = first_step(trainer("sft", flags, "qwen2"), lambda _, own, example: -own).gradients[0]
    assert any(trained in name for name in names)
    assert not any(untrained in name for name in names)


def test_rslora_and_lora_plus(trainer):
    built = trainer("sft", "--use_rslora --lora_rank 16 --lorap_lr_ratio 4")
    assert built.model.get_base_model().model.layers[0].mlp.up_proj.scaling["default"] == 32 / 4
    rates = {parameter: group["lr"] for group in built.create_optimizer().param_groups for parameter in group["params"]}
    assert {(name.split(".")[-3], rates[p]) for name, p in built.model.named_parameters() if p.requires_grad} == {
        ("lora_A", 0.02),
        ("lora_B", 0.08),
    }


@pytest.mark.parametrize(
    "flags", ["--use_dora", "--modules_to_save lm_head embed_tokens", "--quant_bits 4", "--quant_bits 8"]
)
def test_sampler_reference_and_policy_agree_under_each_tuner(flags, run, model_folder, tmp_path, capsys):
    config = hf.LlamaConfig(**tiny.SIZES | {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1})
    hf.LlamaForCausalLM(config).save_pretrained("wide")
    tiny.tokenizer().save_pretrained("wide")
    folder = run("grpo", f"--model wide {flags} --max_steps 3 --learning_rate 0.01 --lr_scheduler_type constant")
    assert "Falling back" not in capsys.readouterr().err
    assert max(logged(folder, "sampler/log_prob_gap")) < (0.05 if "quant" in flags else 1e-5)
    assert logged(folder, "kl")[0] < 1e-9 < 1e-4 < logged(folder, "kl")[-1]


def test_qlora_trains_adapters_on_quantised_weights(trainer):
    built = trainer("sft", "--quant_method bnb --quant_bits 4 --gradient_checkpointing true")
    assert built.model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    first_step(built, lambda _, own, example: -own)


def test_seq_acc_counts_whole_rows(run, tmp_path):
    rows = [
        {"messages": tiny.chat("one", response)}
        for response in ("the cat sat", "the cat sat", "the cat sat", "the cat ran")
    ]
    tiny.write_jsonl(tmp_path / "few.jsonl", rows)
    flags = "--dataset few.jsonl --val_dataset few.jsonl --acc_strategy seq"
    flags += " --tuner_type full --learning_rate 0.01 --max_steps 30"
    folder = run("sft", flags)
    assert (logged(folder, "seq_acc")[0], logged(folder, "eval_seq_acc"), logged(folder, "token_acc")) == (
        0,
        [0.75],
        [],
    )


@pytest.mark.parametrize("method", ["sft", "dpo"])
@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_a_pack_is_its_rows_kept_apart(method, family, trainer):
    packed = trainer(method, "--packing --packing_length 5000 --per_device_train_batch_size 1", family)
    assert len(packed.train_dataset) == 1
    assert_same_steps(record(packed), record(trainer(method, "--per_device_train_batch_size 12", family)))


def test_packing_shortens_an_epoch(trainer):
    built = trainer(
        "sft", "--packing --max_length 150 --max_steps -1 --num_train_epochs 1 --per_device_train_batch_size 1"
    )
    sizes = [sum(len(example["input_ids"]) for example in item["pack"]) for item in built.train_dataset]
    assert max(sizes) <= 150
    assert len(record(built).losses) == len(sizes) < 6


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_a_stream_trains_as_the_same_rows_do(method, trainer):
    flags = (
        "--max_steps 5 --gradient_accumulation_steps 3" if method == "grpo" else "--max_steps 5"
    )  # into a second epoch
    assert_same_steps(record(trainer(method, f"{flags} --streaming")), record(trainer(method, flags)))


def test_a_stream_is_read_no_further_than_needed(run, tmp_path, monkeypatch):
    rows = tiny.rows(4000)
    rows[1100] = rows[3900] = {}
    tiny.write_jsonl(tmp_path / "many.jsonl", rows)
    encode, seen = Encoder.encode, set()
    monkeypatch.setattr(Encoder, "encode", lambda self, row, method: seen.add(row.line) or encode(self, row, method))
    flags = "--dataset many.jsonl --streaming --max_steps 2 --shuffle_buffer_size 1200 --split_dataset_ratio 0.005"
    folder = run("sft", flags)
    assert 1200 < max(seen) < 1400
    assert [row["line"] for row in tiny.read_jsonl(folder / "skipped_rows.jsonl")] == [1101]
    assert [row["solution"] for row in tiny.read_jsonl(folder / "val_dataset.jsonl")] == list("01234")
    assert logged(run("sft", f"{flags} --packing --shuffle_buffer_size 2"), "num_tokens")[-1] > 0.9 * 16 * 256


def test_tokens_are_cached_and_workers_change_nothing(trainer, monkeypatch):
    rows = tiny.rows(1200)
    flags = f"--load_from_cache_file --dataset {tiny.write_jsonl(Path('many.jsonl'), rows)}"
    first = trainer("dpo", f"{flags} --dataset_num_proc 2").train_dataset.to_list()
    assert trainer("dpo", "--dataset many.jsonl").train_dataset.to_list() == first
    assert len(trainer("dpo", f"{flags} --max_length 45").train_dataset) < len(first)
    monkeypatch.setattr(Encoder, "encode", None)
    assert trainer("dpo", flags).train_dataset.to_list() == first


def test_load_balancing_is_added_over_each_micro_batch(trainer):
    built = trainer("sft", "--router_aux_loss_coef 0.5 --tuner_type full --learning_rate 0", "moe")
    steps = record(built)
    rows = built.train_dataset[:4]
    labels = pad_sequence(list(map(torch.tensor, rows["labels"])), batch_first=True, padding_value=-100)
    batch = {**built.processing_class.pad({"input_ids": rows["input_ids"]}, return_tensors="pt"), "labels": labels}
    plain = built.model(**batch, output_router_logits=True)
    assert built.runner.mode.share_prefix
    assert_close(steps.losses[0], (built.model(**batch).loss + 0.5 * plain.aux_loss).item())


def test_neftunes_noise_follows_the_length_of_a_row_and_not_of_a_micro_batch(trainer):
    built, seen = trainer("sft", "--neftune_noise_alpha 5"), []
    embeddings = built.model.get_input_embeddings()

    def note(module, args, kwargs):
        rows = built.train_dataset[:4]["input_ids"]
        seen.append((args[0].size(1), max(map(len, rows))))

    embeddings.register_forward_pre_hook(note, with_kwargs=True)
    record(built)
    assert seen[0][0] == seen[0][1]  # transformers divides the noise by the root of that length


def test_the_cache_is_emptied_as_often_as_asked(trainer):
    built = trainer("sft", "--torch_empty_cache_steps 2 --max_steps 4")
    steps = []
    with patch.object(torch.cuda, "empty_cache", lambda: steps.append(built.state.global_step)):
        record(built)
    assert steps == [0, 2]


def test_attn_impl_governs_padded_batches(trainer):
    assert trainer("sft", "--attn_impl eager --padding_free false").model.config._attn_implementation == "eager"
    assert trainer("sft", "--attn_impl flash_attn --use_liger_kernel").runner.mode.packed
    assert trainer("sft", "--experts_impl eager", "moe").model.config._experts_implementation == "eager"


def test_new_tokens_are_learnt_and_come_back_with_the_adapter(run, tmp_path):
    tiny.write_jsonl(tmp_path / "new.jsonl", [{"messages": tiny.chat("why", "<a><b>")}])
    flags = "--dataset new.jsonl --val_dataset new.jsonl --eval_on_start --learning_rate 0.01"
    first = run("sft", f"{flags} --new_special_tokens '<a>' '<b>' --modules_to_save embed_tokens lm_head")
    assert hf.AutoTokenizer.from_pretrained(first / "last-checkpoint")("<a><b>").input_ids == [320, 321]
    before, after = logged(first, "eval_loss")
    assert after < before
    assert logged(run("sft", f"{flags} --adapters {first / 'last-checkpoint'}"), "eval_loss")[0] == pytest.approx(
        after, rel=1e-5
    )


def test_a_reward_model_of_another_family_and_its_plugin(run, tmp_path):
    judge = hf.Qwen3ForSequenceClassification(hf.Qwen3Config(**tiny.SIZES | {"pad_token_id": 0}, num_labels=1)).eval()
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.content + '|' }}{% endfor %}", eos="<|im_start|>")
    for name in ("judge", "twice"):
        judge.save_pretrained(name)
        tokenizer.save_pretrained(name)
    Path("plugin.py").write_text(
        "from swift.rewards import rm_plugins\n"
        "from swift.utils import to_device\n"
        "class Twice:\n"
        "    def __init__(self, model, template): self.model, self.template = model, template\n"
        "    def __call__(self, inputs, solution, **kwargs):\n"
        "        assert [row['solution'] for row in inputs] == solution\n"
        "        batch = self.template.data_collator([self.template.encode(row) for row in inputs])\n"
        "        return 2 * self.model(**to_device(batch, self.model.device)).logits[:, 0]\n"
        "rm_plugins['twice'] = Twice\n"
    )
    flags = "--reward_funcs format --reward_model judge twice --reward_model_plugin default twice"
    flags += " --external_plugins plugin.py"
    (log,) = tiny.read_jsonl(run("grpo", f"{flags} --max_steps 1 --log_completions") / "completions.jsonl")
    texts = [
        f"{ROWS[int(row)]['messages'][0]['content']}|{response}|"
        for row, response in zip(log["solution"], log["completion"], strict=True)
    ]
    expected = torch.cat([judge(**tokenizer(text, return_tensors="pt")).logits[0] for text in texts]).detach()
    assert_close(log["judge"], expected)
    assert_close(log["twice"], 2 * expected)
    assert_close(log["reward"], 3 * expected)


def test_early_stopping_links_and_the_best_final_weights(run):
    flags = "--val_dataset rows.jsonl --save_steps 1 --max_steps 9 --early_stop_interval 2 --create_checkpoint_symlink"
    folder = run(
        "sft", f"{flags} --greater_is_better --learning_rate 0.003 --load_best_model_at_end --save_final_model"
    )
    assert [(folder / name).resolve().name for name in ("best", "last")] == ["checkpoint-1", "checkpoint-3"]
    assert all(torch.equal(value, weights(folder)[name]) for name, value in weights(folder / "best").items())


def test_a_llama_factory_file_trains_into_its_own_folder(model_folder, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(ROOT)
    line = [
        "train",
        "examples/configs/llama_factory_sft.yaml",
        f"model_name_or_path={model_folder()}",
        f"output_dir={tmp_path}/out",
    ]
    assert main([*line, "--use_cpu"]) == 0
    assert "swiftrl sft --model" in capsys.readouterr().out
    model = PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(model_folder()), tmp_path / "out")
    assert any(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name)
    assert len(logged(tmp_path / "out", "loss")) == 6
    assert main([*line, "num_train_epochs=3", "overwrite_output_dir=false", "--use_cpu"]) == 0
    assert logged(tmp_path / "out", "global_step/max_steps")[-4:-1] == ["7/9", "8/9", "9/9"]


def test_a_config_file_is_kept_with_its_run(model_folder, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    flags = ["--model", model_folder(), "--output_dir", str(tmp_path), "--max_steps", "1", "--use_cpu"]
    assert main(["rlhf", "examples/configs/grpo.yaml", *flags]) == 0
    (folder,) = tmp_path.glob("v0-*")
    assert (folder / "grpo.yaml").read_text() == Path("examples/configs/grpo.yaml").read_text()
    assert logged(folder, "rewards/is_brief/mean")[0] > 0


@pytest.mark.slow
def test_nproc_per_node_starts_ranks_and_passes_on_their_verdict(words, tmp_path):
    def launch(flags):
        variables = os.environ | {"NPROC_PER_NODE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.run(
            [sys.executable, "-m", "swiftrl", *words("sft", flags)],
            env=variables,
            capture_output=True,
            text=True,
            timeout=300,
        )

    done = launch("--max_steps 2 --streaming --log_level info")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("SFT on 16 rows") == done.stderr.count("--log_level") == done.stderr.count("\n") == 1
    (folder,) = (tmp_path / "out").iterdir()
    assert json.loads((folder / "checkpoint-2" / "args.json").read_text())["world_size"] == 2
    done = launch("--dataset absent.jsonl")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_lora_on_experts_has_no_dropout(words, run, model_folder, capsys):
    flags = f"--model {model_folder('moe')} --max_steps 1 --target_parameters gate_up_proj down_proj"
    folder = run("sft", flags)
    assert json.loads((folder / "args.json").read_text())["lora_dropout"] == 0
    assert any("experts" in name for name in weights(folder / "checkpoint-1"))
    assert main(words("sft", f"{flags} --lora_dropout 0.1")) == 2 and "take no dropout" in capsys.readouterr().err
