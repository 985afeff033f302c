"""Sequence, tensor and expert parallelism and FSDP2 give one process's losses and weights, on the real engines."""

import shutil
import sys
from dataclasses import dataclass, field

import pytest
import torch
import transformers as hf
from peft import PeftModel

from swiftrl.kernels import tiled_mlp
from swiftrl.options.parser import parse
from tests import tiny, tiny_vision
from tests.distributed.outcomes import TRAINING, assert_same_outcome, outcome
from tests.distributed.test_zero import ZERO2, ZERO3
from tests.running import argv, on_ranks

SEQUENCE, FSDP, OFFLOAD = "--sequence_parallel_size 2", "--fsdp fsdp2", "--fsdp fsdp2_offload"
TENSOR, EXPERT = "--deepspeed zero1 --deepspeed_autotp_size 2", "--deepspeed zero1 --expert_parallel_size 2"
FULL, CHECKPOINTING, CUT = "--tuner_type full", "--gradient_checkpointing true", "--max_tokens_per_micro_batch 90"
BFLOAT16 = "--torch_dtype bfloat16"
TOWER = "--freeze_vit false --freeze_aligner false"


@dataclass
class Case:
    method: str
    model: object
    data: object
    flags: str
    batch: int  # of a step, on all ranks
    layouts: list
    resumed: list = field(default_factory=list)  # further layouts, which also resume from the second step

    def words(self, layout="", ranks=1):
        flags = f"{TRAINING} {self.flags} {layout} --gradient_accumulation_steps 1"
        together = 2 ** (layout.count(SEQUENCE) + layout.count("autotp"))
        size = self.batch // (ranks if self.method in ("grpo", "ppo") else ranks // together)
        return argv(self.method, self.model, self.data, f"{flags} --per_device_train_batch_size {size}")


def run(case):
    words, resumes = case
    tiled_mlp.TOKENS = 16  # so that these rows take several tiles, and ranks have unequally many
    if "--deepspeed_autotp_size" in words:  # DeepSpeed would refuse another dtype than the last run's
        sys.modules["deepspeed.runtime.tensor_parallel.init_utils"]._TP_MODEL_INIT_ARGS = None
    whole = outcome(words)
    if not resumes:
        return whole, None
    copy = whole.folder.with_name(f"copy-of-{whole.folder.name}")
    if torch.distributed.get_rank() == 0:
        shutil.copytree(whole.folder / "checkpoint-2", copy)
    torch.distributed.barrier()
    return whole, outcome([*words, "--resume_from_checkpoint", str(copy)])


def compare(cases, folder, ranks=2):
    # Once DeepSpeed has tensor-parallel groups, a process can build no engine without them.
    tried = [(case, layout) for case in cases for layout in case.layouts + case.resumed]
    tried.sort(key=lambda each: "autotp" in each[1])
    jobs = [(case.words(layout, ranks), layout in case.resumed) for case, layout in tried]
    (results, *_), _ = on_ranks(run, jobs, folder, ranks)
    alone = {id(case): outcome(case.words()) for case in cases}
    for (case, layout), (got, resumed) in zip(tried, results, strict=True):
        name = case.method, case.model, case.flags, layout
        (assert_alike_in_bfloat16 if BFLOAT16 in case.flags else assert_same_outcome)(got, alone[id(case)], name)
        assert "each prompt once" in got.mode
        if resumed:
            assert all(torch.equal(resumed.final[key], weight) for key, weight in got.final.items()), name
            assert resumed.logged("loss")[-1] == got.logged("loss")[-1], name
            assert_loads_without_swiftrl(got.folder / "checkpoint-3", parse(case.words()))
    return [(case, layout, got, alone[id(case)]) for (case, layout), (got, _) in zip(tried, results, strict=True)]


def assert_alike_in_bfloat16(got, expected, name):
    """Only the first step starts from the same weights."""
    for metric, tolerance in (("loss", 0.02), ("grad_norm", 0.05)):
        assert got.logged(metric)[0] == pytest.approx(expected.logged(metric)[0], rel=tolerance), name
    assert {key: weight.shape for key, weight in got.final.items()} == {k: w.shape for k, w in expected.final.items()}
    assert all(weight.dtype == torch.bfloat16 for key, weight in got.final.items() if "lora_" not in key), name


def assert_loads_without_swiftrl(checkpoint, options):
    if options.tuner_type == "full":
        model, report = hf.AutoModelForCausalLM.from_pretrained(checkpoint, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        assert model.config.architectures == [type(model).__name__]
    else:
        model = PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(options.model), checkpoint)
        assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.fixture
def rows(tmp_path):
    """Of very unequal length. After a long prompt, the first rank of a sequence-parallel group has no scored token."""
    records = tiny.rows(24)
    for record in records[::3]:
        record["messages"][0]["content"] = "the red cat sat on the blue mat " * 14 + record["messages"][0]["content"]
    return tiny.write_jsonl(tmp_path / "rows.jsonl", records)


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEO_MIN_TOKEN_NUM", "2")
    return tiny_vision.write_rows(tmp_path / "data", [tiny_vision.ROWS[index] for index in (0, 2, 3, 1, 2, 4, 5, 2)])


def test_sequence_parallelism_and_fsdp(model_folder, vision_folder, rows, images, tmp_path):
    llama, qwen, hybrid = model_folder(), model_folder("qwen2"), model_folder("hybrid")
    held_out, system = f"--val_dataset {rows}#3 --eval_steps 2", f"{CUT} --system '{'a red mat ' * 15}'"
    on_zero3, on_fsdp, both = f"{SEQUENCE} {ZERO3}", f"{SEQUENCE} {FSDP}", [SEQUENCE, FSDP]
    teacher = f"--teacher_model {llama} --lmbda 0.6"
    cases = [
        Case("sft", llama, rows, f"{FULL} {system} {held_out}", 4, [f"{SEQUENCE} {ZERO2}", OFFLOAD], both),
        Case("sft", qwen, rows, CHECKPOINTING, 4, [SEQUENCE, on_zero3], [FSDP]),
        Case("dpo", qwen, rows, f"{FULL} {CHECKPOINTING}", 4, [*both, on_zero3, on_fsdp]),
        Case("dpo", llama, rows, system, 4, both),
        Case("sft", llama, rows, "--target_modules down_proj", 2, [on_zero3]),  # the first MLP's input has no gradient
        Case("grpo", llama, rows, f"{CUT} {held_out}", 8, [SEQUENCE, f"{FSDP} --ds3_gather_for_generation false"]),
        Case("grpo", qwen, rows, f"{FULL} {CUT} --num_iterations 2", 8, [], both),
        Case("grpo", hybrid, rows, f"{CUT} {CHECKPOINTING}", 8, [on_zero3, FSDP]),
        Case("sft", hybrid, rows, FULL, 2, [SEQUENCE]),
        Case("dpo", vision_folder("qwen3_vl"), images, f"{FULL} {TOWER}", 2, [*both, on_zero3]),
        Case("grpo", vision_folder("qwen2_5_vl"), images, "", 8, both),
        Case("sft", model_folder("moe"), rows, f"{FULL} --router_aux_loss_coef 0.1", 2, [on_fsdp]),
        Case("sft", qwen, rows, f"{FULL} {BFLOAT16} {CHECKPOINTING}", 4, [on_zero3], [on_fsdp]),
        Case(
            "sft",
            hybrid,
            rows,
            f"{BFLOAT16} --new_special_tokens zzz --modules_to_save embed_tokens lm_head",
            4,
            [on_fsdp],
        ),
        Case("kto", llama, rows, "", 2, [on_fsdp]),
        Case("orpo", llama, rows, "", 2, [on_fsdp]),
        Case("rm", qwen, rows, FULL, 2, [on_fsdp]),
        Case("ppo", llama, rows, f"--num_ppo_epochs 2 --ptx_dataset {rows} --ptx_coef 0.5", 4, [on_fsdp]),
        Case("gkd", qwen, rows, teacher, 2, [on_fsdp]),
    ]
    for case, layout, got, alone in compare(cases, tmp_path):
        if (
            "--fsdp" in layout
            and case.model in (llama, qwen)
            and case.method not in ("rm", "ppo")
            and BFLOAT16 not in case.flags
        ):
            assert [2 * held for held in got.bytes_held] == alone.bytes_held
        assert got.continuing or not alone.continuing or SEQUENCE not in layout


def test_tensor_and_expert_parallelism(model_folder, vision_folder, rows, images, tmp_path):
    moe, zero2 = model_folder("moe"), "--deepspeed zero2"
    held_out = f"--val_dataset {rows}#3 --eval_steps 2"
    cases = [
        Case("sft", moe, rows, f"{FULL} {CUT} {held_out}", 4, [], [EXPERT]),
        Case("sft", moe, rows, f"{FULL} --router_aux_loss_coef 0.1", 2, [f"{EXPERT} {SEQUENCE}"]),
        Case("dpo", moe, rows, f"{FULL} {CHECKPOINTING}", 4, [f"{EXPERT} {zero2}_offload"]),
        Case("grpo", moe, rows, f"{FULL} {CUT}", 8, [EXPERT]),
        Case("grpo", moe, rows, "", 8, [], [f"{EXPERT} --deepspeed zero0"]),
        Case("grpo", model_folder("qwen3_5_moe"), rows, FULL, 8, [EXPERT]),
        Case("grpo", model_folder("deepseek_v3"), rows, FULL, 8, [EXPERT]),
        Case("sft", model_folder(), rows, f"{FULL} {CUT} {held_out}", 4, [], [TENSOR]),
        Case("dpo", model_folder("qwen2"), rows, f"{FULL} {CHECKPOINTING}", 4, [f"{TENSOR} {zero2}"]),
        Case("grpo", model_folder("qwen3"), rows, f"{FULL} {CUT}", 8, [TENSOR]),
        Case("dpo", moe, rows, f"{FULL} {BFLOAT16}", 4, [], [f"{EXPERT} {zero2}"]),
        Case("sft", moe, rows, BFLOAT16, 4, [], [f"{EXPERT} --deepspeed zero0"]),
        Case("sft", model_folder("qwen3"), rows, f"{FULL} {BFLOAT16}", 4, [], [TENSOR]),
        Case("sft", model_folder("mistral"), rows, FULL, 2, [f"{TENSOR} {zero2}_offload"]),
        Case("sft", model_folder("gemma3"), rows, FULL, 2, [TENSOR]),
        Case("sft", vision_folder("qwen2_5_vl"), images, f"{FULL} {TOWER}", 2, [TENSOR]),
        Case("grpo", vision_folder("qwen3_vl"), images, FULL, 8, [TENSOR]),
    ]
    for case, layout, got, alone in compare(cases, tmp_path):
        if FULL in case.flags and BFLOAT16 not in case.flags and case.model in (moe, model_folder("qwen2")):
            is_split = (
                ("experts",) if EXPERT in layout else ("_proj.weight", "q_proj.bias", "k_proj.bias", "v_proj.bias")
            )
            split = sum(weight.nbytes for name, weight in alone.final.items() if any(map(name.count, is_split)))
            assert got.bytes_held == [whole - split // 2 for whole in alone.bytes_held]  # the policy and any reference


def test_four_ranks(model_folder, rows, tmp_path):
    cases = [
        Case("dpo", model_folder("qwen2"), rows, f"{FULL} {CHECKPOINTING} {CUT}", 4, [f"{SEQUENCE} {ZERO3}"]),
        Case("grpo", model_folder(), rows, CUT, 8, [f"{SEQUENCE} {FSDP}"]),
        Case("sft", model_folder("moe"), rows, FULL, 4, [EXPERT]),
        Case("sft", model_folder("qwen3"), rows, FULL, 4, [TENSOR, f"{TENSOR} {SEQUENCE}"]),
    ]
    compare(cases, tmp_path, ranks=4)
