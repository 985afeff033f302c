"""The architectures of docs/models.md, and rows for each."""

from dataclasses import dataclass

from tests import tiny, tiny_vision


@dataclass(frozen=True)
class Architecture:
    title: str
    family: str  # a key of tiny.CONFIGS, or with images of tiny_vision.FAMILIES
    images: bool = False

    def __str__(self):
        return self.family + "_vl" * self.images

    def folder(self, request):
        return request.getfixturevalue("vision_folder" if self.images else "model_folder")(self.family)

    @property
    def rows(self):
        if self.images:
            return tiny_vision.ROWS[:4]
        # They start alike, so the prefix tree has three levels.
        opening = "the red cat sat on the blue mat under a tree " * 2
        rows = tiny.rows(4)
        for row in rows:
            row["messages"][0]["content"] = opening + row["messages"][0]["content"]
        return rows

    def data(self, folder):
        return tiny_vision.write_rows(folder / "data", self.rows)


ARCHITECTURES = [
    Architecture("Qwen3", "qwen3"),
    Architecture("Qwen3 MoE", "moe"),
    Architecture("Qwen3-VL", "qwen3_vl", images=True),
    Architecture("Qwen3-VL MoE", "qwen3_vl_moe", images=True),
    Architecture("Qwen3-Next", "qwen3_next"),
    Architecture("Qwen3.5, text only", "hybrid"),
    Architecture("Qwen3.5", "qwen3_5", images=True),
    Architecture("Qwen3.5 MoE, text only", "qwen3_5_moe"),
    Architecture("Qwen3.5 MoE", "qwen3_5_moe", images=True),
    Architecture("Qwen4", "qwen4"),
    Architecture("Gemma 2", "gemma2"),
    Architecture("Gemma 3, text only", "gemma3"),
    Architecture("Gemma 3", "gemma3", images=True),
    Architecture("Gemma 4, text only", "gemma4"),
    Architecture("Gemma 4 E2B, E4B", "gemma4_e2b", images=True),
    Architecture("Gemma 4 26B-A4B", "gemma4_a4b", images=True),
    Architecture("Gemma 4 unified", "gemma4_unified", images=True),
    Architecture("gpt-oss", "gpt_oss"),
    Architecture("Llama 4, text only", "llama4"),
    Architecture("Llama 4", "llama4", images=True),
    Architecture("GLM-4.5", "glm4_moe"),
    Architecture("GLM-4.7 Flash", "glm4_moe_lite"),
    Architecture("GLM-5", "glm_moe_dsa"),
    Architecture("GLM-4V", "glm4v", images=True),
    Architecture("DeepSeek-V3", "deepseek_v3"),
    Architecture("DeepSeek-V4", "deepseek_v4"),
    Architecture("Mistral 3", "mistral3", images=True),
    Architecture("Phi-3", "phi3"),
    Architecture("LFM2", "lfm2"),
    Architecture("Granite 4 hybrid", "granite_hybrid"),
    Architecture("Nemotron-H", "nemotron_h"),
]
# Those that tests/with_vllm trains beside a real vLLM.
TODAYS_WITH_VLLM = ["granite_hybrid", "llama4", "gpt_oss", "qwen3_5_vl"]
WITH_VLLM = {"moe", "qwen3_vl_vl", *TODAYS_WITH_VLLM}
