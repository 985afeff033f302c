"""SFT, a reward model and PPO as one recipe, on two ranks under ZeRO-3."""

from pathlib import Path

from safetensors.torch import load_file

from tests import tiny
from tests.running import logged, recipe, weights

# As in GLM-4, a turn ends with the next role's token, which the template does not write.
GLM = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def test_each_stage_hands_its_weights_to_the_next_across_model_families():
    special = ("<|endoftext|>", "<|user|>", "<|assistant|>", "[gMASK]", "<sop>")
    actor = tiny.model("glm4")
    actor.resize_token_embeddings(tiny.VOCABULARY + 3)
    actor.generation_config.eos_token_id = [0, 1]
    actor.save_pretrained("actor")
    tiny.tokenizer(GLM, special, special[0]).save_pretrained("actor")
    tiny.model("mistral").save_pretrained("judge")
    tiny.other_tokenizer().save_pretrained("judge")
    rows = tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(16))
    flags = f"--max_steps 4 --logging_steps 1 --report_to none --gradient_accumulation_steps 1 --val_dataset {rows}#4"
    done = recipe("full_size/4_sft_rm_ppo.sh", flags, ACTOR="actor", JUDGE="judge", NPROC_PER_NODE="2", OUTPUT="out")
    assert "Reward   out/rm" in done.stdout and "Critic   from out/sft, on the policy's base" in done.stdout
    folder = Path("out/ppo")
    assert logged(folder, "kl")[0] == 0 != logged(folder, "kl")[-1]  # the reference is the SFT adapter
    assert min(logged(folder, "rewards/rm/std")) > 0 and len(logged(folder, "ptx_loss")) == 4
    start, end = weights(Path("out/sft")), weights(folder)
    assert start.keys() == end.keys() and not any(end[name].equal(weight) for name, weight in start.items())
    critic = load_file(folder / "checkpoint-4" / "critic" / "weights.safetensors")
    assert all(weight.any() for weight in critic.values()) and any("score" in name for name in critic)
