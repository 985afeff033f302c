"""How near a step comes to the machine's limit: the arithmetic that it needs, and the rate of large products."""

import json
import multiprocessing
import time
from pathlib import Path

from workloads import FOLLOW_UP, LORA_RANK, Workload


def product_rate() -> float:
    """FLOP/s in float32. In a process of its own, which gives its memory back."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_product_rate)


def _product_rate() -> float:
    import torch

    # On AMD's CPUs oneDNN can be twice as fast as torch's own choice.
    def onednn(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")

    sizes, device = ([8192], "cuda") if torch.cuda.is_available() else ([1024, 2048], "cpu")
    kernels, rates = [torch.mm] + [onednn] * (device == "cpu" and torch.backends.mkldnn.is_available()), []
    for matrix in (torch.randn(size, size, device=device) for size in sizes):
        for kernel in kernels * 12:
            started = time.perf_counter()
            kernel(matrix, matrix)[0, 0].item()
            rates.append(2 * len(matrix) ** 3 / (time.perf_counter() - started))
    return max(rates)


def needed_flops(load: Workload, folder: Path, sampled_tokens: float) -> float:
    """Of a step's products, with each prompt and image once, no padding and nothing computed again.

    A system prompt counts with each prompt, though swiftrl computes it once a pass.
    """
    from transformers import AutoTokenizer

    whole = json.loads((folder / load.model / "config.json").read_text())
    tokenizer, rows = AutoTokenizer.from_pretrained(folder / load.model), load.rows(folder)
    tower, total = whole.get("vision_config"), 0.0
    patches = (tower["image_size"] // tower["patch_size"]) ** 2 if tower else 0
    for row in rows:
        turns = [len(tokenizer(turn["content"]).input_ids) for turn in row["messages"]]
        if load.method == "grpo":
            observed = (load.turns - 1) * (len(tokenizer(FOLLOW_UP).input_ids) + 10)  # with the chat's marks
            completions = [sampled_tokens + observed] * load.generations
        else:
            rejected = [len(tokenizer(row["rejected_response"]).input_ids)] if load.method == "dpo" else []
            completions = [turns.pop() + 1, *(length + 1 for length in rejected)]
        prompt = sum(turns) + 5 * len(turns) + 3 + patches // whole.get("scale_factor", 1) ** 2  # with the chat's marks
        total += group_flops(whole.get("text_config", whole), load.method, prompt, completions)
        if tower:
            width, inner = tower["hidden_size"], tower["intermediate_size"]
            total += tower["num_hidden_layers"] * patches * 4 * width * (2 * width + inner + patches)
    return total / len(rows) * load.batch * load.accumulate / (load.generations if load.method == "grpo" else 1)


def group_flops(config: dict, method: str, prompt: int, completions: list[float]) -> float:
    """Backward costs as much as forward where the weights are frozen, and twice as much in attention."""
    products, attention = _forward(config, prompt, completions)
    others = {"sft": 0, "dpo": 1, "grpo": 2}[method]  # the reference's pass, and sampling
    return products * (2 + others) + attention * (3 + others)


def _forward(config: dict, prompt: int, completions: list[float]) -> tuple[float, float]:
    """Of the last layer, a token that is not scored needs only its keys and values."""
    width, inner, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    size = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys, scored = size * config["num_attention_heads"], size * config["num_key_value_heads"], sum(completions)
    recurrent = (config.get("layer_types") or []).count("linear_attention")
    attending = layers - recurrent
    gates = queries if recurrent else 0  # Qwen3.5 gates the output of its attention
    mlp = 3 * _linear(width, inner)
    layer = _linear(width, queries + gates) + 2 * _linear(width, keys) + _linear(queries, width) + mlp
    weights = prompt * ((attending - 1) * layer + 2 * width * keys)
    weights += scored * (attending * layer + width * config["vocab_size"])
    if recurrent:
        weights += (prompt + scored) * recurrent * (_gated_delta_net(config) + mlp)
    pairs = (attending - 1) * prompt**2 / 2 + attending * sum(
        completion * (prompt + completion / 2) for completion in completions
    )
    return 2 * weights, 4 * queries * pairs


def _linear(inputs: int, outputs: int) -> int:
    """A token's multiply-adds in a linear layer and its adapter."""
    return inputs * outputs + LORA_RANK * (inputs + outputs)


def _gated_delta_net(config: dict) -> int:
    """Its projections, and the state's two reads and one update."""
    width, heads, key_size = config["hidden_size"], config["linear_num_value_heads"], config["linear_key_head_dim"]
    keys, values = key_size * config["linear_num_key_heads"], config["linear_value_head_dim"] * heads
    projections = _linear(width, 2 * keys + values) + 2 * _linear(width, values) + 2 * _linear(width, heads)
    return projections + 3 * key_size * values
