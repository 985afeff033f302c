"""Models that call tools, and playing episodes with replies that a test has written."""

import asyncio
import shlex
from pathlib import Path

import torch
import transformers as hf
import trl
from tokenizers import AddedToken

from swiftrl.commands.agents import open_episode_loop
from swiftrl.commands.encoding import open_encoder
from swiftrl.commands.train import prepare
from swiftrl.data.splits import stats_of
from swiftrl.options.parser import parse
from swiftrl.rollout.engine import Completion, Output, Session
from swiftrl.runs.clock import PhaseClock
from tests import tiny

PLUGIN, TRL_PLUGIN = (Path(__file__).with_name(name) for name in ("plugin.py", "trl_plugin.py"))
SCHEDULED = f"--external_plugins {PLUGIN} --reward_funcs whole_episode"
QUESTION = {"messages": tiny.chat("why the cat")}


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


CALL = call("calculator", '{"expression":"6*7"}')  # a template would write a space after that colon


def template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def talker(folder, name="qwen2_5", family="qwen2", special=(), eos="<|im_end|>"):
    """A random model that often ends its turn, closes its reasoning or writes CALL, which is one token."""
    words = tiny.tokenizer(template(name), ("<|im_start|>", "<|im_end|>", *special), eos, bos_token="<|im_start|>")
    words.add_tokens([AddedToken(text, normalized=False) for text in (CALL, "<think>", "</think>")])
    config = tiny.CONFIGS[family]()
    config.update({"vocab_size": len(words), "max_position_embeddings": 4096, "eos_token_id": words.eos_token_id})
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config)
    tiny.lengthen_memory(model)
    with torch.no_grad():
        # The first dimension of the hidden states is kept constant, and so acts as a bias.
        model.get_input_embeddings().weight[:, 0] = 12
        for key, weight in model.named_parameters():
            if key.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                weight[0] = 0
        head = model.get_output_embeddings().weight
        head[:, 0] = 0
        favoured = words.convert_tokens_to_ids([eos, CALL, "</think>"])
        head[favoured] = 0
        states = model.base_model(torch.arange(2, 300)[None]).last_hidden_state[0]
        odds = torch.tensor([0.5, 0.6, 0.3])  # of each, against all other tokens together
        head[favoured, 0] = ((states @ head.T).logsumexp(1).mean() + odds.log()) / states[:, 0].mean()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


class Scripted(Session):
    """Each episode's replies are those of its script: texts, which then end their turn, or token ids."""

    def __init__(self, scripts, tokenizer):
        super().__init__()
        self.scripts, self.tokenizer = [iter(script) for script in scripts], tokenizer
        self.requests, self.ended = [[] for _ in scripts], []

    def step(self):
        outputs = []
        for key, request in self.take_waiting().items():
            self.requests[request.episode].append(request)
            ids = next(self.scripts[request.episode])
            if isinstance(ids, BaseException):
                raise ids
            if isinstance(ids, str):
                ids = [*self.tokenizer.encode(ids, add_special_tokens=False), self.tokenizer.eos_token_id]
            kept = ids[: request.max_tokens]
            outputs.append(Output(key, [Completion(kept, [-1.0] * len(kept), kept != ids)], True))
        return outputs

    def has_unfinished(self):
        return bool(self.waiting)

    def end_episode(self, episode):
        self.ended.append(episode)

    def prompt(self, turn, episode=0):
        return self.tokenizer.decode(self.requests[episode][turn].prompt_ids)


def play(model, flags, *scripts, row=QUESTION, reward="--reward_funcs format"):
    """One episode for each script, all of one group. Returns them, and the session."""
    from swiftrl.rollout.multi_turn.loop import EpisodeStart

    data = tiny.write_jsonl(Path("rows.jsonl"), [row])
    line = f"rlhf --rlhf_type grpo --model {model} --dataset {data} --use_cpu true {reward} {flags}"
    options, splits = prepare(parse(shlex.split(line)))
    options, source, encoder = open_encoder(options, splits)
    options, loop = open_episode_loop(options, encoder, stats_of(splits.train).columns)
    (example,) = encoder.encode(next(splits.train[0].rows()), "grpo")
    starts = [EpisodeStart(example | {"place": "rows.jsonl:1", "media": None}, 7 + i, 7) for i in range(len(scripts))]
    session = Scripted(scripts, source.tokenizer)
    try:
        return loop.play(starts, session, source.context_size, PhaseClock()), session
    finally:
        assert not asyncio.all_tasks(loop._loop) or options.mcp_servers
        loop.close()


def write(name, code):
    from textwrap import dedent

    Path(name).write_text(dedent(code))
    return name


def trained_text(played, tokenizer):
    return tokenizer.decode(played.episode.completion)
