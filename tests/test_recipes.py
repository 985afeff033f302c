"""Every recipe resolves, and those for a CPU run on tiny models.

The shell runs each with a `swiftrl` that only notes its words, and those are then run here, which saves the imports.
"""

import glob
import io
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from swiftrl.cli import main
from swiftrl.options.parser import parse
from swiftrl.options.preflight import check_ready
from tests import tiny, tiny_vision
from tests.conftest import ROOT
from tests.running import PLUGIN, weights

RECIPES = {str(path.relative_to(ROOT / "examples")): path.read_text() for path in ROOT.glob("examples/**/*.sh")}
FOR_A_CPU = [name for name, text in RECIPES.items() if "# Hardware: a CPU" in text]
VARIABLES = ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MAX_PIXELS", "FPS_MAX_FRAMES")
SLURM = {"SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_NODEID": "1", "SLURM_SUBMIT_DIR": str(ROOT)}
PROGRAMS = {
    "swiftrl": f"#!{sys.executable}\nimport json, os, sys\n"
    "print(json.dumps([sys.argv[1:], dict(os.environ)]), file=open('commands.jsonl', 'a'))",
    "srun": '#!/bin/sh\nexec "$@"',
    "scontrol": "#!/bin/sh\necho n1; echo n2",
}
TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def commands_of(name, **variables):
    Path("bin").mkdir()
    for program, text in PROGRAMS.items():
        Path("bin", program).write_text(text)
        Path("bin", program).chmod(0o755)
    variables |= SLURM | {"PATH": f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", ROOT / "examples" / name], env=os.environ | variables, check=True)
    noted = tiny.read_jsonl(Path("commands.jsonl"))
    return [(words, {name: own[name] for name in VARIABLES if name in own}) for words, own in noted]


@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"plan/five_runs.sh"}))  # tests/planning has that
def test_a_recipe_says_what_it_needs_and_resolves(name, capsys, monkeypatch):
    assert re.match(r"#!/usr/bin/env bash\n(# .*\n){1,2}# Hardware: .*\n#   ", RECIPES[name])
    for words, variables in commands_of(name, CHECKPOINT="checkpoint", OUT="round"):
        os.environ.update(variables)
        assert main([*words, "--print_config"]) == 0
        out, err = capsys.readouterr()
        config = json.loads(out)
        files = [file for flag in ("dataset", "val_dataset", "external_plugins") for file in config.get(flag, ())]
        local = [file.partition("#")[0] for file in files if file.startswith(("/", "output"))]
        assert err == "" and all(map(glob.glob, local))
        if not config.get("adapters") and not config.get("use_vllm"):
            check_ready(parse(words))
        if name == "scale/slurm.sh":
            assert (config["world_size"], variables["NODE_RANK"], variables["MASTER_ADDR"]) == (16, "1", "n1")


@pytest.mark.parametrize("name", sorted(FOR_A_CPU))
@pytest.mark.slow
def test_a_recipe_for_a_cpu_runs(name, capsys, monkeypatch):
    if is_vlm := name.startswith("vision"):
        tiny_vision.save("idefics3", Path("model"))
    else:
        model = tiny.model("llama")
        model.config.max_position_embeddings = 1024
        model.save_pretrained("model")
        tiny.tokenizer(TOOLS).save_pretrained("model")
        tiny.model("qwen2").save_pretrained("teacher")
        tiny.tokenizer(TOOLS).save_pretrained("teacher")
    if name.startswith("after"):
        adapted = tiny.model("llama", lora=True)
        adapted.peft_config["default"].base_model_name_or_path = "model"
        adapted.save_pretrained("adapter")
    monkeypatch.setattr(sys, "stdin", io.StringIO("a cat\n"))
    for words, variables in commands_of(name, CHECKPOINT="adapter", NPROC_PER_NODE="1"):
        os.environ.update(variables)
        small = ["--model", "model", *["--teacher_model", "teacher"] * ("--teacher_model" in words)]
        small += ["--processor_kwargs", "{}"] * is_vlm + ["--mrl_dims", '{"8": 1}'] * ("--mrl_dims" in words)
        small += ["--max_samples", "8", "--max_new_tokens", "4"] * (words[0] in ("infer", "compare"))
        if trains := words[0] in ("sft", "pt", "rlhf"):
            small += ["--max_samples", "20", "--max_steps", "2", "--use_cpu", "true", "--report_to", "none"]
            small += ["--write_report", "false", "--logging_steps", "1", *rewarded(parse(words))]
            small += ["--val_dataset", f"{words[words.index('--val_dataset') + 1]}#8"] if "tasks/" in name else []
        assert main(words + small) == 0
        printed = capsys.readouterr().out
        if trains:
            assert_trained(Path(re.search(r"^Run +(.+)$", printed, re.MULTILINE)[1]))
        else:
            assert ("[[Tokyo" if words[0] == "data" else "Model    model") in printed


def rewarded(options):
    """A random model earns none of a recipe's rewards and ends no completion, so it gets one more reward."""
    if not options.has_rewards:
        return []
    rewards = ["--external_plugins", *options.external_plugins, str(PLUGIN), "--reward_funcs", *options.reward_funcs]
    return [*rewards, "checksum", "--overlong_filter", "false"]


def assert_trained(folder):
    """Both steps have a gradient, and it reached the saved weights."""
    steps = [row for row in tiny.read_jsonl(folder / "logging.jsonl") if "grad_norm" in row]
    assert len(steps) == 2 and all(math.isfinite(row["loss"]) and math.isfinite(row["grad_norm"]) for row in steps)
    assert not (folder / "skipped_steps.jsonl").exists()
    assert all(row["grad_norm"] > 0 for row in steps)
    saved = weights(folder / "checkpoint-2")
    assert all(weight.isfinite().all() for weight in saved.values())
    assert all(weight.any() for name, weight in saved.items() if "lora_B" in name)
