"""Write config.json files with the published dimensions of some models, so that they can be planned offline.

python make_configs.py FOLDER
"""

import sys
from pathlib import Path

import transformers as hf


def sizes(hidden, layers, heads, key_heads, intermediate, vocabulary, tied, **others):
    return {
        "hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": key_heads, "intermediate_size": intermediate, "vocab_size": vocabulary,
        "tie_word_embeddings": tied, "max_position_embeddings": 32768, "dtype": "bfloat16", **others,
    }  # fmt: skip


QWEN_3B = sizes(2048, 36, 16, 2, 11008, 151936, True)
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 2048}
EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
CONFIGS = {
    "Qwen2.5-0.5B": hf.Qwen2Config(**sizes(896, 24, 14, 2, 4864, 151936, True)),
    "Qwen2.5-3B": hf.Qwen2Config(**QWEN_3B),
    "Qwen2.5-7B": hf.Qwen2Config(**sizes(3584, 28, 28, 4, 18944, 152064, False)),
    "Qwen2.5-72B": hf.Qwen2Config(**sizes(8192, 80, 64, 8, 29568, 152064, False)),
    "Qwen3.5-4B": hf.Qwen3_5TextConfig(**sizes(2560, 32, 16, 4, 9216, 248320, True)),
    "Qwen3-30B-A3B": hf.Qwen3MoeConfig(**sizes(2048, 48, 32, 4, 6144, 151936, False, **EXPERTS)),
    "Qwen3-235B-A22B": hf.Qwen3MoeConfig(
        **sizes(4096, 94, 64, 4, 12288, 151936, False, **EXPERTS | {"moe_intermediate_size": 1536})
    ),
    "Qwen2.5-VL-3B": hf.Qwen2_5_VLConfig(
        text_config=QWEN_3B | {"rope_parameters": MROPE}, vision_config=TOWER, tie_word_embeddings=True,
        dtype="bfloat16",
    ),
    "GLM-4-9B": hf.Glm4Config(**sizes(4096, 40, 32, 2, 13696, 151552, False, head_dim=128)),
    # GLM-350M's dimensions, in an architecture that transformers has.
    "Reward-350M": hf.GPT2Config(n_embd=1024, n_layer=24, n_head=16, vocab_size=50048, bos_token_id=0, eos_token_id=0),
}  # fmt: skip

if __name__ == "__main__":
    for name, config in CONFIGS.items():
        config.save_pretrained(Path(sys.argv[1], name))
