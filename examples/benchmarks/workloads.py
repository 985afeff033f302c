"""The reference workloads: their data, their models and the settings that every tool gets.

`python workloads.py DIR GSM8K` writes the data sets and local models into DIR. GSM8K is a folder with that data
set's train.jsonl and example_model_solutions.jsonl (Cobbe et al., 2021; github.com/openai/grade-school-math).
"""

import json
import random
import sys
from pathlib import Path

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SYSTEM = "Solve the problem step by step. End with '#### ' and the number."

# batch counts completions for GRPO and pairs for DPO. Every workload is float32 LoRA, rank 16.
WORKLOADS = {
    "sft": dict(method="sft", model="text", batch=8, accumulate=1, steps=4),
    "dpo": dict(method="dpo", model="text", batch=2, accumulate=1, steps=3),
    "grpo-short": dict(method="grpo", model="text", batch=4, accumulate=4, steps=2, completion=128),
    "grpo-long": dict(method="grpo", model="text", batch=4, accumulate=2, steps=2, completion=64),
    "grpo-vision": dict(method="grpo", model="vision", batch=4, accumulate=2, steps=2, completion=32),
    "dpo-memory": dict(method="dpo", model="wide-vocab", batch=1, accumulate=1, steps=1, checkpointing=True),
}
GENERATIONS = 8
GRPO_BETA = 0.04


def read(folder: Path, pattern: str) -> list[dict]:
    return [json.loads(line) for line in next(folder.glob(pattern)).read_text().splitlines()]


def turn(role: str, content: str) -> dict:
    return {"role": role, "content": content}


def prompt(question: str, examples: list[dict]) -> list[dict]:
    shots = "".join(f"Question: {e['question']}\nAnswer: {e['answer']}\n\n" for e in examples)
    return [turn("system", SYSTEM), turn("user", f"{shots}Question: {question}")]


def write_data(out: Path, gsm8k: Path) -> None:
    from PIL import Image, ImageDraw
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    train, rng = read(gsm8k, "train.jsonl")[:2000], random.Random(0)

    def padded_prompt(question: str, tokens: int) -> list[dict]:
        """As many worked examples as fit in `tokens`; no two rows share theirs."""
        examples: list[dict] = []
        while True:
            more = [*examples, rng.choice(train[1000:])]
            if len(tokenizer(prompt(question, more)[1]["content"]).input_ids) > tokens:
                return prompt(question, examples)
            examples = more

    def pairs(tokens: int, count: int) -> list[dict]:
        wrong = [r for r in read(gsm8k, "*model_solutions.jsonl") if not r["6b_finetuning"]["is_correct"]]
        return [
            {
                "messages": [*padded_prompt(r["question"], tokens), turn("assistant", r["ground_truth"])],
                "rejected_response": r["6b_finetuning"]["solution"],
            }
            for r in wrong[:count]
        ]

    def picture(index: int) -> dict:
        image, count = Image.new("RGB", (512, 512), "white"), rng.randint(1, 6)
        for cell in rng.sample(range(16), count):
            x, y = cell % 4 * 128, cell // 4 * 128
            ImageDraw.Draw(image).ellipse((x + 16, y + 16, x + 112, y + 112), fill="red")
        image.save(path := out / f"circles-{index}.png")
        question = "<image>Describe the picture in detail, then count the circles."
        return {"messages": [turn("user", question)], "images": [str(path)], "solution": str(count)}

    sets = {
        "sft": [{"messages": [*prompt(r["question"], []), turn("assistant", r["answer"])]} for r in train[:32]],
        "dpo": pairs(700, 6),
        "grpo-short": [{"messages": prompt(r["question"], []), "solution": r["answer"]} for r in train[:4]],
        "grpo-long": [{"messages": padded_prompt(r["question"], 800), "solution": r["answer"]} for r in train[:2]],
        "grpo-vision": [picture(i) for i in range(2)],
        "dpo-memory": pairs(3800, 1),
    }
    for name, rows in sets.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_models(out: Path) -> None:
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(TEXT_MODEL)
    tokenizer.save_pretrained(out / "text")
    hf.AutoModelForCausalLM.from_pretrained(TEXT_MODEL).save_pretrained(out / "text")

    # One 512-pixel tile an image: the default, 17 tiles, takes half a minute an image on two cores.
    processor = hf.AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False, size={"longest_edge": 512})
    processor.save_pretrained(out / "vision")
    hf.AutoModelForImageTextToText.from_pretrained(VISION_MODEL).save_pretrained(out / "vision")

    # Qwen2.5-0.5B's width and vocabulary with 2 of its 24 layers, random weights: logits dominate memory.
    hf.set_seed(0)
    config = hf.LlamaConfig(
        vocab_size=151936, hidden_size=896, intermediate_size=4864, num_hidden_layers=2, num_attention_heads=14,
        num_key_value_heads=2, max_position_embeddings=8192, tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id,
    )  # fmt: skip
    hf.LlamaForCausalLM(config).save_pretrained(out / "wide-vocab")
    tokenizer.save_pretrained(out / "wide-vocab")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    write_data(folder, Path(sys.argv[2]))
    write_models(folder)
