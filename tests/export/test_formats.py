"""Quantised exports, Ollama's Modelfile, and LLaMA-Factory's configs for a trained model."""

import json
import os
import re
import shlex
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import requests
import torch
import transformers as hf

from swiftrl.cli import main
from swiftrl.export.drift import TEXT
from tests import tiny
from tests.inference import plain
from tests.running import free_port

SYSTEM = 'say """ and {{ .System }} \\ é\nPARAMETER stop x'
FOLDED = (  # as Gemma's: the system prompt is part of the first question
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
    "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def kl(first, second):
    ids = torch.tensor([tiny.tokenizer()(TEXT)["input_ids"][:256]])
    first, second = (plain.logits(model, {"input_ids": ids}).float().log_softmax(-1) for model in (first, second))
    return (first.exp() * (first - second)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        ("bnb --quant_bits 4", 0.05),
        ("bnb --quant_bits 8", 0.002),
        *(
            pytest.param(*case, marks=pytest.mark.extras)
            for case in [("fp8", 0.01), ("gptq --quant_bits 4", 0.06), ("awq --quant_bits 4", 0.05)]
        ),
    ],
)
def test_plain_transformers_loads_it_and_it_is_as_near_as_reported(
    flags, most, trained, model_folder, rows, capsys, monkeypatch
):
    if "awq" in flags and not torch.cuda.is_available():  # it needs a GPU only because it pins memory
        monkeypatch.setattr("swiftrl.export.quantise.check_device", lambda options: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    base = model_folder("qwen2", wide=True)
    checkpoint = trained("--learning_rate 1", base)
    data = f"--dataset {rows} --quant_n_samples 8" if flags[:3] in ("gpt", "awq") else ""
    assert main(f"export --adapters {checkpoint} --quant_method {flags} {data}".split()) == 0
    (folder,) = checkpoint.parent.glob(f"checkpoint-2-{flags[:3]}*")
    model, original = hf.AutoModelForCausalLM.from_pretrained(folder), plain.load(base, checkpoint)
    assert (folder / "model.safetensors").stat().st_size < 0.7 * Path(base, "model.safetensors").stat().st_size
    assert 0 < kl(original, model) < most < kl(original, plain.load(base))
    assert float(re.search(r"KL (\S+)", capsys.readouterr().out)[1]) == pytest.approx(kl(original, model), rel=0.1)
    assert main(f"infer --model {folder} --val_dataset {rows}#2 --max_new_tokens 3".split()) == 0


def rendered(modelfile, messages):
    """Evaluate the few forms of Go's templates that the Modelfile uses, by translating them to Jinja."""
    from jinja2 import Environment

    text = re.search(r'TEMPLATE """(.*)"""\n', modelfile)[1]
    for go, jinja in (
        ("{{ if .System }}", "{% if system %}"), ("{{ .System }}{{ \"", "{{ system }}{{ \""),
        ("{{ else }}", "{% else %}"),
        ("{{ $answered := false }}{{ range .Messages }}", "{% set s = namespace() %}{% for m in messages %}"),
        ('{{ if eq .Role "assistant" }}', '{% if m.role == "assistant" %}'), ("{{ .Content }}", "{{ m.content }}"),
        ('{{ else if ne .Role "system" }}', '{% elif m.role != "system" %}'), ("{{ if $answered }}", "{% if s.on %}"),
        ("{{ $answered = true }}", "{% set s.on = true %}"), ("{{ end }}{{ end }}", "{% endif %}{% endfor %}"),
        ("{{ $answered = false }}", "{% set s.on = false %}"), ("{{ end }}", "{% endif %}"),
    ):  # fmt: skip
        text = text.replace(go, jinja)
    system = messages[0]["content"] if messages[0]["role"] == "system" else None
    return Environment().from_string(text).render(messages=messages, system=system)


def conversations():
    system = [{"role": "system", "content": SYSTEM}]
    for asked in (
        tiny.chat("why"),
        tiny.chat("a", "b", "c", "d", "e"),
        [{"role": "system", "content": "no"}, *tiny.chat("a")],
    ):
        yield asked, asked if asked[0]["role"] == "system" else system + asked


@pytest.mark.parametrize("template", [tiny.CHATML, FOLDED])
def test_the_modelfile_renders_as_the_chat_template_and_the_system_prompt_stays_text(template, model_folder):
    Path("template.jinja").write_text(template)
    line = f"export --model {model_folder()} --to_ollama true --chat_template template.jinja --output_dir out --top_k 7"
    assert main([*line.split(), "--system", SYSTEM]) == 0
    modelfile = Path("out/Modelfile").read_text()
    assert [line.split()[0] for line in modelfile.splitlines()] == ["FROM", "TEMPLATE", *["PARAMETER"] * 6]
    assert 'stop "<|im_end|>"\nPARAMETER temperature 0\nPARAMETER top_k 7\n' in modelfile
    for asked, whole in conversations():
        expected = tiny.tokenizer(template).apply_chat_template(whole, add_generation_prompt=True, tokenize=False)
        assert rendered(modelfile, asked) == expected
    assert json.loads(Path("out/config.json").read_text())["rope_theta"] == 10000
    assert torch.equal(plain.logits(plain.load("out")), plain.logits(plain.load(model_folder())))


@pytest.mark.extras
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on the PATH")
def test_ollama_imports_it_renders_the_same_prompts_and_stops(model_folder):
    line = f"export --model {model_folder(wide=True)} --to_ollama true --output_dir out --system {shlex.quote(SYSTEM)}"
    assert main(shlex.split(line)) == 0
    host = f"127.0.0.1:{free_port()}"
    variables = os.environ | {"OLLAMA_HOST": host, "HOME": str(Path.cwd()), "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=variables) as server:
        try:
            for _ in range(100):
                with suppress(requests.ConnectionError):
                    requests.get(f"http://{host}", timeout=5)
                    break
                time.sleep(0.2)
            subprocess.run(["ollama", "create", "tiny", "-f", "out/Modelfile"], env=variables, check=True)
            for asked, whole in conversations():
                body = {"model": "tiny", "messages": asked, "stream": False, "_debug_render_only": True}
                found = requests.post(f"http://{host}/api/chat", json=body, timeout=60).json()["_debug_info"]
                expected = tiny.tokenizer().apply_chat_template(whole, add_generation_prompt=True, tokenize=False)
                assert found["rendered_template"] == expected
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--quant_method gptq --quant_bits 4", "Add --dataset"),
        ("--quant_bits 4", "needs a format"),
        ("--quant_method bnb --quant_bits 4 --to_ollama true", "ollama create --quantize"),
        ("--quant_method fp8", "pip install llmcompressor"),
        ("--to_ollama true --chat_template numbered.jinja", "write one by hand"),
    ],
)
def test_mistakes(flags, words, model_folder, capsys, monkeypatch):
    monkeypatch.setattr("swiftrl.options.preflight.find_spec", lambda name: None)
    Path("numbered.jinja").write_text(tiny.CHATML.replace("m['role'] +", "m['role'] + loop.index | string +"))
    assert main(f"export --model {model_folder()} {flags}".split()) == 2 and words in capsys.readouterr().err
    assert not Path("output").exists()


def test_llama_factorys_export_chat_and_api_configs(trained, model_folder, capsys, monkeypatch):
    checkpoint = trained()
    common = f"model_name_or_path: {model_folder()}\ntemplate: qwen3\ntrust_remote_code: true\n"
    adapter = f"adapter_name_or_path: {checkpoint}\nfinetuning_type: lora\n"
    export = "export_dir: merged\nexport_size: 5\nexport_device: cpu\nexport_legacy_format: false\n"
    Path("merge.yaml").write_text(common + adapter + export)
    assert main(["export", "merge.yaml"]) == 0
    assert torch.allclose(
        plain.logits(plain.load("merged")), plain.logits(plain.load(model_folder(), checkpoint)), atol=1e-4
    )

    def resolved(command, text, *overrides):
        Path("config.yaml").write_text(common + text)
        capsys.readouterr()
        assert main([command, "config.yaml", *overrides, "--print_config"]) == 0
        return json.loads(capsys.readouterr().out)

    gptq = resolved("export", f"{export}export_quantization_bit: 4\nexport_quantization_dataset: data/c4_demo.jsonl")
    assert (gptq["quant_method"], gptq["quant_bits"], gptq["dataset"]) == ("gptq", 4, ["data/c4_demo.jsonl"])
    chat = resolved("chat", f"{adapter}infer_backend: huggingface")
    assert (chat["command"], chat["adapters"], chat["temperature"], chat["top_p"]) == (
        "infer",
        [str(checkpoint)],
        0.95,
        0.7,
    )
    monkeypatch.setenv("API_PORT", "8123")
    api = resolved("api", "vllm_enforce_eager: true", "infer_backend=vllm", "do_sample=false")
    assert (api["command"], api["port"], api["host"], api["temperature"]) == ("deploy", 8123, "127.0.0.1", 0)
    assert api["vllm_enforce_eager"] and api["served_model_name"] == "gpt-3.5-turbo"
