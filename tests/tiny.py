"""Tiny models of real transformers classes, with random weights, and a tokenizer to match. Nothing is downloaded."""

import json
import random

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from swiftrl.distributed import shards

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
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}  # fmt: skip
DELTA_NET = {
    "head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
GEMMA4 = MIXED | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 30.0}
# As E2B has them: an embedding for each layer, and last layers that use the keys and values of earlier ones.
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"], "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY + 16,
}  # fmt: skip
# The chunks and the steps of the queries' temperature are 8,192 tokens long in the published models.
LLAMA4 = {
    "head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 4, "no_rope_layer_interval": 2,
    "attention_chunk_size": 12, "floor_scale": 7, "attn_scale": 0.5,
}  # fmt: skip
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "qwen2": lambda: hf.Qwen2Config(**SIZES),
    "qwen3": lambda: hf.Qwen3Config(**SIZES, head_dim=16),
    "mistral": lambda: hf.MistralConfig(**SIZES, sliding_window=6),
    "gemma3": lambda: hf.Gemma3TextConfig(**SIZES, **MIXED, head_dim=8),
    "gemma2": lambda: hf.Gemma2Config(**SIZES, **MIXED, head_dim=8, attn_logit_softcapping=2.0),
    "moe": lambda: hf.Qwen3MoeConfig(**SIZES, **EXPERTS),
    "glm4": lambda: hf.Glm4Config(**SIZES, head_dim=8),
    "granite": lambda: hf.GraniteConfig(**SIZES, logits_scaling=0.5),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, n_positions=256, initializer_range=0.2,
        bos_token_id=1, eos_token_id=1,
    ),
    "hybrid": lambda: hf.Qwen3_5TextConfig(**SIZES, **DELTA_NET),
    "qwen3_5_moe": lambda: hf.Qwen3_5MoeTextConfig(**SIZES, **DELTA_NET, **SHARED_EXPERT),
    "qwen3_next": lambda: hf.Qwen3NextConfig(**SIZES, **DELTA_NET, **SHARED_EXPERT),
    "qwen4": lambda: hf.Qwen4TextConfig(
        **SIZES, **DELTA_NET | {"layer_types": ["linear_attention", "indexed_attention"]}, hc_count=2, hc_lowrank=8,
        indexer_n_heads=2, indexer_head_dim=16, indexer_budget=512,
    ),
    "lfm2": lambda: hf.Lfm2Config(**SIZES, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    "granite_hybrid": lambda: hf.GraniteMoeHybridConfig(
        **SIZES, layer_types=["linear_attention", "full_attention"], num_local_experts=4, shared_intermediate_size=16,
        mamba_n_heads=8, mamba_d_state=8, mamba_chunk_size=16, attention_multiplier=0.25, time_step_limit=(0.05, 9.0),
    ),
    "nemotron_h": lambda: hf.NemotronHConfig(
        **{name: value for name, value in SIZES.items() if name != "num_hidden_layers"}, **ROUTED, head_dim=8,
        layers_block_type=["linear_attention", "moe", "full_attention", "mlp"], moe_shared_expert_intermediate_size=16,
        mamba_num_heads=4, mamba_head_dim=8, n_groups=2, ssm_state_size=8, chunk_size=16,
    ),
    "gpt_oss": lambda: hf.GptOssConfig(
        **SIZES | {"max_position_embeddings": 2**17}, **MIXED, head_dim=8, num_local_experts=4, num_experts_per_tok=2
    ),
    "gemma4": lambda: hf.Gemma4TextConfig(**SIZES | GEMMA4_SMALL),
    "llama4": lambda: hf.Llama4TextConfig(**SIZES, **LLAMA4),
    "phi3": lambda: hf.Phi3Config(**SIZES, original_max_position_embeddings=256),
    "glm4_moe": lambda: hf.Glm4MoeConfig(**SIZES, **ROUTED, head_dim=8),
    "glm4_moe_lite": lambda: hf.Glm4MoeLiteConfig(**SIZES | LATENT, **ROUTED),
    "glm_moe_dsa": lambda: hf.GlmMoeDsaConfig(
        **SIZES | LATENT, **ROUTED, first_k_dense_replace=1, index_head_dim=16, index_n_heads=2
    ),
    "deepseek_v3": lambda: hf.DeepseekV3Config(**SIZES | LATENT, **ROUTED, first_k_dense_replace=1),
    "deepseek_v4": lambda: hf.DeepseekV4Config(
        **SIZES | {"num_key_value_heads": 1}, head_dim=16, q_lora_rank=16, n_routed_experts=4, num_experts_per_tok=2,
        layer_types=["sliding_attention", "compressed_sparse_attention"], mlp_layer_types=["moe", "moe"], hc_mult=2,
        hc_sinkhorn_iters=2, sliding_window=8, o_groups=2, o_lora_rank=8, index_n_heads=2, index_head_dim=16,
        partial_rotary_factor=0.5,
    ),
}  # fmt: skip

# One family for each of: a gated delta net, Mamba-2, a short convolution, sinks, a soft cap, and chunked attention.
MECHANISMS = ["hybrid", "nemotron_h", "lfm2", "gpt_oss", "gemma2", "llama4"]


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
    lengthen_memory(built)
    if not lora:
        return built
    # PEFT's all-linear takes Llama 4's router, and refuses Nemotron-H's out_proj.
    targets = r".*\.(in|q|k|v|o|gate|up|down)_proj" if family in ("llama4", "nemotron_h") else "all-linear"
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=targets, fan_in_fan_out=family == "gpt2")
    return perturb(get_peft_model(built, config)).eval()


@torch.no_grad()
def lengthen_memory(built):
    """As initialised, sinks take next to no attention and recurrent layers forget at once, which would hide faults."""
    for name, parameter in built.named_parameters():
        if name.endswith(".sinks"):
            parameter.copy_(torch.linspace(1, 4, len(parameter)))
        elif name.endswith(".A_log"):
            parameter.copy_(torch.linspace(-5, -1, len(parameter)))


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
    if hasattr(text, "linear_key_head_dim"):
        text.linear_key_head_dim = text.linear_value_head_dim = 128
    if hasattr(text, "conv_L_cache"):  # LFM2's published configs have these
        text.conv_dim = text.block_dim = 128
    if hasattr(text, "floor_scale"):  # vLLM's chunks are whole blocks of its KV cache
        text.attention_chunk_size = 128
    if hasattr(text, "mamba_d_head"):
        text.mamba_d_head = 32
    rope = getattr(text, "rope_parameters", None) or {}
    if "mrope_section" in rope and rope.get("partial_rotary_factor", 1) == 1:
        text.rope_parameters["mrope_section"] = [6, 5, 5]
    return config


def perturb(policy, seed=1):
    """Move the trainable weights off the reference's: LoRA's B is then not zero, and neither is the KL term."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for _, parameter in sorted(policy.named_parameters()):
            if parameter.requires_grad:
                with shards.gathered([parameter], to_change=True):
                    whole = shards.whole(parameter)
                    whole += 0.02 * torch.randn(whole.shape, generator=generator).to(whole)
    return policy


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
