"""The reference workloads: their data, their models and the settings that every tool gets.

    python workloads.py DIR [GSM8K]

writes the data sets and local models into DIR. Run it in ms-swift's environment, whose transformers is the oldest.
The problems are GSM8K's (Cobbe et al., 2021), from the hub, or from a folder with that data set's train.jsonl. If the
folder has its example_model_solutions.jsonl too, those are the rejected replies; otherwise other problems' answers are.
"""

import argparse
import json
import random
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SYSTEM = "Solve the problem step by step. End with '#### ' and the number."
GRPO_BETA = 0.04
LORA_RANK = 16
MAX_LENGTH = 4096
FOLLOW_UP = "Check your last step once more, and then go on to the next one."  # after each turn of an episode
PROBLEMS_IN_A_ROW = (1, 2, 1, 1, 5, 1, 1, 2, 1, 3, 1, 1, 4, 1, 2, 1)  # for rows of mixed length
SHORT_QUESTIONS = ("What is the capital of France?", "Say hello.", "Is ice cold? Answer yes or no.", "What is 2 + 2?")


@dataclass(frozen=True)
class Workload:
    """Float32 LoRA. `batch` counts completions for GRPO and pairs for DPO."""

    data: str
    method: str
    batch: int
    accumulate: int
    steps: int
    model: str = "text"
    completion: int = 0
    generations: int = 8
    checkpointing: bool = False
    turns: int = 1  # of each episode; `completion` limits each
    defaults: bool = False  # each tool keeps its own batch size and checkpointing, and gets only the size of a step
    at_once: int = 0  # completions that a tool may decode together; 0 is all

    def words(self, folder: Path) -> list[str]:
        """The one command line that both ms-swift and swiftrl get. The batch size of both is 1 by default."""
        words = f"""{"sft" if self.method == "sft" else "rlhf --rlhf_type " + self.method}
            --tuner_type lora --lora_rank {LORA_RANK} --lora_alpha {2 * LORA_RANK} --lora_dropout 0
            --target_modules all-linear --torch_dtype float32 --fp16 false --bf16 false --learning_rate 1e-5
            --max_length {MAX_LENGTH} --max_steps {self.steps} --gradient_accumulation_steps {self.accumulate}
            --logging_steps 1 --save_strategy no --report_to none --dataloader_num_workers 0""".split()
        if not self.defaults:
            words += ["--per_device_train_batch_size", str(self.batch)]
            words += ["--gradient_checkpointing", str(self.checkpointing).lower()]
        words += ["--model", str(folder / self.model), "--dataset", str(folder / f"{self.data}.jsonl")]
        if self.method == "grpo":
            words += f"""--num_generations {self.generations} --max_completion_length {self.completion}
                --beta {GRPO_BETA} --temperature 1.0 --reward_funcs checksum""".split()
            words += ["--external_plugins", str(Path(__file__).resolve().with_name("reward.py"))]
        if self.turns > 1:
            words += [str(Path(__file__).resolve().with_name("scheduler.py"))]
            words += ["--multi_turn_scheduler", "follow_up", "--max_turns", str(self.turns)]
        return words

    def rows(self, folder: Path) -> list[dict]:
        return read(folder / f"{self.data}.jsonl")


WORKLOADS = {
    load.data: load
    for load in (
        Workload("default-sft", "sft", batch=1, accumulate=16, steps=1, defaults=True),
        Workload("default-dpo", "dpo", batch=1, accumulate=8, steps=1, defaults=True),
        Workload("default-grpo", "grpo", batch=1, accumulate=8, steps=1, completion=48, defaults=True),
        Workload("grpo-uneven", "grpo", batch=4, accumulate=8, steps=1, completion=256, generations=4, at_once=16),
        Workload("sft", "sft", batch=8, accumulate=1, steps=4),
        Workload("dpo", "dpo", batch=2, accumulate=1, steps=3),
        Workload("grpo-short", "grpo", batch=4, accumulate=4, steps=2, completion=128),
        Workload("grpo-long", "grpo", batch=4, accumulate=2, steps=2, completion=64),
        Workload("grpo-hybrid", "grpo", batch=4, accumulate=2, steps=2, model="hybrid", completion=64),
        Workload("grpo-turns", "grpo", batch=4, accumulate=2, steps=1, completion=16, turns=6),
        Workload("grpo-vision", "grpo", batch=4, accumulate=2, steps=2, model="vision", completion=32),
        Workload("dpo-memory", "dpo", batch=1, accumulate=1, steps=1, model="wide-vocab", checkpointing=True),
    )
}


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write(path: Path, rows: list[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def problems(gsm8k: Path | None) -> list[dict]:
    if gsm8k:
        return read(gsm8k / "train.jsonl")[:2000]
    from datasets import load_dataset

    return load_dataset("openai/gsm8k", "main", split="train[:2000]").to_list()


def contests(gsm8k: Path | None, train: list[dict]) -> list[tuple[str, str, str]]:
    """Questions, each with a right and a wrong answer."""
    if path := gsm8k and next(gsm8k.glob("*model_solutions.jsonl"), None):
        wrong = [row for row in read(path) if not row["6b_finetuning"]["is_correct"]]
        return [(row["question"], row["ground_truth"], row["6b_finetuning"]["solution"]) for row in wrong]
    return [(row["question"], row["answer"], other["answer"]) for row, other in pairwise(train)]


def turn(role: str, content: str) -> dict:
    return {"role": role, "content": content}


def prompt(question: str, examples: list[dict]) -> list[dict]:
    shots = "".join(f"Question: {e['question']}\nAnswer: {e['answer']}\n\n" for e in examples)
    return [turn("system", SYSTEM), turn("user", f"{shots}Question: {question}")]


def write_data(out: Path, gsm8k: Path | None) -> None:
    from PIL import Image, ImageDraw
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    train, rng = problems(gsm8k), random.Random(0)

    def padded_prompt(question: str, tokens: int) -> list[dict]:
        """As many worked examples as fit in `tokens`; no two rows share theirs."""
        examples: list[dict] = []
        while True:
            more = [*examples, rng.choice(train[1000:])]
            if len(tokenizer(prompt(question, more)[1]["content"]).input_ids) > tokens:
                return prompt(question, examples)
            examples = more

    def words_of(text: str, tokens: int) -> str:
        return tokenizer.decode(tokenizer(text).input_ids[:tokens])

    def pairs(tokens: int, count: int) -> list[dict]:
        return [
            {"messages": [*padded_prompt(question, tokens), turn("assistant", right)], "rejected_response": wrong}
            for question, right, wrong in contests(gsm8k, train)[:count]
        ]

    def image_row(index: int) -> dict:
        image, count = Image.new("RGB", (512, 512), "white"), rng.randint(1, 6)
        for cell in rng.sample(range(16), count):
            x, y = cell % 4 * 128, cell // 4 * 128
            ImageDraw.Draw(image).ellipse((x + 16, y + 16, x + 112, y + 112), fill="red")
        image.save(path := out / f"circles-{index}.png")
        question = "<image>Describe the picture in detail, then count the circles."
        return {"messages": [turn("user", question)], "images": [str(path)], "solution": str(count)}

    def joined(first: int, count: int) -> list[dict]:
        """Several problems as one question with one answer."""
        part = train[first : first + count]
        question, answer = ("\n\n".join(row[key] for row in part) for key in ("question", "answer"))
        return [turn("user", question), turn("assistant", answer)]

    def long_pair(first: int) -> dict:
        question = turn("user", f"{train[first]['question']}\nThen make up two more problems, and solve them.")
        chosen, rejected = (joined(start, 3)[1] for start in (first, first + 3))
        return {"messages": [question, chosen], "rejected_response": rejected["content"]}

    answers = [{"messages": [*prompt(r["question"], []), turn("assistant", r["answer"])]} for r in train[:80]]
    sets = {
        "sft": answers[:32],
        "dpo": pairs(700, 6),
        "grpo-short": [{"messages": prompt(r["question"], []), "solution": r["answer"]} for r in train[:4]],
        "grpo-long": [{"messages": padded_prompt(r["question"], 800), "solution": r["answer"]} for r in train[:2]],
        "grpo-turns": [{"messages": padded_prompt(r["question"], 1000)} for r in train[:1]],
        "grpo-vision": [image_row(i) for i in range(2)],
        "dpo-memory": pairs(3800, 1),
    }
    sets["grpo-hybrid"] = sets["grpo-long"]
    sets["default-sft"] = [{"messages": joined(100 + 6 * n, size)} for n, size in enumerate(PROBLEMS_IN_A_ROW)]
    sets["default-dpo"] = [long_pair(200 + 6 * n) for n in range(8)]
    sets["default-grpo"] = [{"messages": [turn("user", words_of(joined(300, 12)[0]["content"], 320))]}]
    questions = [*SHORT_QUESTIONS, *(row["question"] for row in train[:4])]
    sets["grpo-uneven"] = [{"messages": [turn("user", question)]} for question in questions]
    # For growth.py.
    sets["many-rows"] = answers
    sets["half-dead"] = [row | {"dead": bool(place % 2)} for place, row in enumerate(sets["grpo-short"])]
    sets |= {f"prompt-{n}": [{"messages": padded_prompt(r["question"], n)} for r in train[:2]] for n in (380, 3800)}
    # For defaults.py: the problems as they are.
    sets["gsm8k-sft"] = [{"messages": [turn("user", r["question"]), turn("assistant", r["answer"])]} for r in train]
    sets["gsm8k-grpo"] = [{"messages": [turn("user", r["question"])]} for r in train]
    sets["gsm8k-dpo"] = [
        {"messages": [turn("user", question), turn("assistant", right)], "rejected_response": wrong}
        for question, right, wrong in contests(gsm8k, train)
    ]
    for name, rows in sets.items():
        write(out / f"{name}.jsonl", rows)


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

    # Qwen3.5-0.8B at half its width and a third of its depth, random weights: three gated delta nets to one attention.
    config = hf.Qwen3_5TextConfig(
        vocab_size=len(tokenizer), hidden_size=512, intermediate_size=1792, num_hidden_layers=8, num_attention_heads=4,
        num_key_value_heads=1, linear_num_key_heads=8, linear_num_value_heads=8, tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id,
    )  # fmt: skip
    hf.Qwen3_5ForCausalLM(config).save_pretrained(out / "hybrid")
    tokenizer.save_pretrained(out / "hybrid")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("gsm8k", type=Path, nargs="?")
    options = parser.parse_args()
    if options.gsm8k and not (options.gsm8k / "train.jsonl").is_file():
        parser.error(f"{options.gsm8k} has no train.jsonl. Name GSM8K's folder, or none to use the hub.")
    options.folder.mkdir(parents=True, exist_ok=True)
    write_data(options.folder, options.gsm8k)
    write_models(options.folder)
