"""Tiny models of real transformers classes, with random weights, and a tokenizer to match. Nothing is downloaded."""

import json
import random
from contextlib import nullcontext

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
WORDS = "the a cat dog sat ran on under red blue mat tree one two three yes no why how is user assistant system"
VOCABULARY = 320

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large enough that a token's context visibly changes its score
    "eos_token_id": 1,
    "pad_token_id": 1,
    "bos_token_id": None,
}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "qwen2": lambda: hf.Qwen2Config(**SIZES),
    "qwen3": lambda: hf.Qwen3Config(**SIZES, head_dim=16),
    "mistral": lambda: hf.MistralConfig(**SIZES, sliding_window=6),
    "gemma3": lambda: hf.Gemma3TextConfig(**SIZES, **MIXED, head_dim=8),
    "gemma2": lambda: hf.Gemma2Config(**SIZES, **MIXED, head_dim=8, attn_logit_softcapping=2.0),
    "moe": lambda: hf.Qwen3MoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "glm4": lambda: hf.Glm4Config(**SIZES, head_dim=8),
    "granite": lambda: hf.GraniteConfig(**SIZES, logits_scaling=0.5),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, n_positions=256, initializer_range=0.2,
        bos_token_id=1, eos_token_id=1,
    ),
    "hybrid": lambda: hf.Qwen3_5TextConfig(
        **SIZES, head_dim=16, layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8,
        linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4,
    ),
}  # fmt: skip


def tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>"), eos="<|im_end|>", **tokens):
    """Byte-level BPE whose pad token is its end token."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    size = VOCABULARY - 2 + len(special)
    learner = trainers.BpeTrainer(
        vocab_size=size, special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([WORDS, " " + WORDS], learner)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, pad_token=eos, chat_template=template, **tokens
    )


def model(family, lora=False, wide=False):
    torch.manual_seed(0)
    config = widened(CONFIGS[family]()) if wide else CONFIGS[family]()
    attention = "eager" if family == "gemma2" else None
    built = hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    if not lora:
        return built
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
    return perturb(get_peft_model(built, config)).eval()


def classifier(folder, family="qwen2", words=None):
    """A reward model, with the usual tokenizer or with `words`."""
    torch.manual_seed(3)
    config = CONFIGS[family]()
    config.num_labels = 1
    hf.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return str(folder)


def other_tokenizer():
    """Its ids, special tokens and template all differ from the usual one's."""
    template = "{% for m in messages %}[{{ m['role'] }}] {{ m['content'] }}</s>{% endfor %}"
    return tokenizer(template + "{% if add_generation_prompt %}[assistant] {% endif %}", ("</s>",), "</s>")


def widened(config):
    """vLLM's attention takes no head narrower than 32."""
    text = config.get_text_config()
    text.hidden_size, text.head_dim, text.intermediate_size, text.initializer_range = 128, 32, 64, 0.08
    if hasattr(text, "moe_intermediate_size"):
        text.moe_intermediate_size = 64
    if "mrope_section" in text.rope_parameters:
        text.rope_parameters["mrope_section"] = [6, 5, 5]
    return config


def perturb(policy, seed=1):
    """Move the trainable weights off the reference's: LoRA's B is then not zero, and neither is the KL term."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for _, parameter in sorted(policy.named_parameters()):
            if parameter.requires_grad:
                with _editable(parameter):
                    parameter += 0.02 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return policy


def _editable(parameter):
    if not hasattr(parameter, "ds_id"):
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(parameter, modifier_rank=0)


def sentence(rng, least=1, most=12):
    return " ".join(rng.choices(WORDS.split(), k=rng.randint(least, most)))


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def rows(count, seed=0):
    """Rows of uneven lengths that serve every method."""
    rng = random.Random(seed)
    return [
        {
            "messages": chat(f"{index} {sentence(rng, 2, 25)}", sentence(rng)),
            "rejected_response": sentence(rng) + " no",
            "solution": str(index),
            "label": index % 3 > 0,
        }
        for index in range(count)
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
