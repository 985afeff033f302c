"""ms-swift's schedulers and environments."""

import shlex
import subprocess
import sys
import time
from importlib import import_module
from importlib.util import find_spec

import pytest
import requests

from swiftrl.cli import main
from swiftrl.commands.agents import with_server_agent
from swiftrl.options.parser import parse
from swiftrl.rewards.aliases import install_aliases
from swiftrl.rollout.multi_turn.monitor import EpisodeMonitor
from tests.agents.playing import PLUGIN, QUESTION, play, trained_text, write
from tests.running import free_port

END = "<|im_end|>"
SUM = QUESTION | {"problem": "why one and two", "solution": "3"}


def scheduled(model, name, *scripts, flags="", **others):
    return play(model, f"--external_plugins {PLUGIN} --multi_turn_scheduler {name} {flags}", *scripts, **others)


@pytest.mark.parametrize(
    "line",
    [
        "swift.plugin MultiTurnScheduler multi_turns Env envs ContextManager context_managers",
        "swift.plugin.multi_turn MultiTurnScheduler RolloutScheduler GYMScheduler multi_turns",
        "swift.llm RolloutInferRequest RequestConfig",
        "swift.llm.infer.protocol ChatCompletionResponseChoice RolloutResponseChoice RolloutOutput",
        "swift.rollout.multi_turn MultiTurnScheduler OpenEnvScheduler",
        "swift.rollout.gym_env Env envs",
        "swift.rollout.openenv_wrapper OpenEnvWrapper",
        "swift.infer_engine.protocol RolloutInferRequest RolloutOutput ChatCompletionResponse",
    ],
)
def test_both_generations_import_paths(line):
    install_aliases()
    module, *names = line.split()
    assert all(getattr(import_module(module), name) for name in names)


def test_a_result_that_is_appended_to_the_reply_is_seen_and_not_trained(talking):
    (played,), session = scheduled(talking(), "appending", ["red", " blue", " yes"])
    (reply,) = played.sample.messages[1:]
    assert (
        reply["content"].startswith("red ")
        and reply["content"].endswith(" yes")
        and played.sample.text == reply["content"]
    )
    assert session.prompt(2).endswith("assistant\n" + reply["content"].removesuffix(" yes"))
    assert trained_text(played, session.tokenizer) == f"red{END} blue{END} yes{END}"
    assert played.sample.infos == {"num_turns": 3, "results": 2}


def test_a_scheduler_may_run_its_own_loop_and_mask_a_turn(talking):
    (played,), session = scheduled(talking(), "own_loop", ["red", "blue"])
    assert trained_text(played, session.tokenizer) == f"blue{END}" and played.sample.infos["own"]
    assert [message["content"] for message in played.sample.messages] == ["why the cat", "red", "why", "blue"]
    (played,), session = scheduled(talking(), "own_loop", ["red", "red"])
    assert trained_text(played, session.tokenizer) == f"red{END}"
    first = len(session.requests[0][0].prompt_ids)
    (full,), _ = scheduled(talking(), "own_loop", ["red"], flags=f"--max_length {first + 1}")
    assert full.episode.truncated and full.sample.infos["own"] and (full.sample.text, full.error) == ("red", None)


@pytest.mark.parametrize(
    ("step", "seen", "trained", "error"),
    [
        ("return {**kept, 'response_token_ids': ids[:2]}", "red", "red", None),
        ("return {**kept, 'response_loss_mask': [0] * len(ids)}", "red cat", "", None),
        ("request.messages[-1]['content'] = ids[:-1]; return kept", "red cat", f"red cat{END}", None),
        ("return {**kept, 'response_token_ids': other}", "red cat", f"red cat{END}", None),
        ("return {**kept, 'response_loss_mask': [1]}", "", "", "has 1 values for 4"),
        ("return request", "", "", "must return a dict"),
    ],
)  # fmt: skip
def test_what_step_returns(step, seen, trained, error, talking):
    plugin = write("editing.py", f"""
        from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
        class Editing(MultiTurnScheduler):
            def __init__(self, max_turns):
                super().__init__(max_turns=max_turns)
            def step(self, request, choice, turn):
                kept, ids = {{'infer_request': request}}, choice.token_ids
                other = self.tokenizer.convert_tokens_to_ids([*'red', 'Ġcat'])  # the same text
                {step}
        multi_turns['editing'] = Editing
    """)  # fmt: skip
    flags = f"--external_plugins {plugin} --multi_turn_scheduler editing --max_turns 2"
    (played,), session = play(talking(), flags, ["red cat", " yes"])
    if error:
        assert error in played.error
    else:
        assert session.prompt(1).endswith(f"assistant\n{seen}")
        assert trained_text(played, session.tokenizer) == f"{trained} yes{END}"


def test_math_tip_trick_cuts_a_wrong_answer(talking):
    wrong, right = "one two <answer>4</answer>", " <answer>3</answer>"
    (retried, done), session = scheduled(talking(), "math_tip_trick", [wrong, right], [right], row=SUM)
    assert session.prompt(1).endswith("assistant\none two Wait, I think I went wrong somewhere,")
    assert trained_text(retried, session.tokenizer).split() == ["one", "two", f"<answer>3</answer>{END}"]
    assert (retried.metrics["num_turns"], done.metrics["num_turns"]) == (2, 1)


@pytest.mark.parametrize("name", ["thinking_tips_scheduler", "math_tip_trick_multi_turn"])
def test_a_wrong_answer_gets_one_more_try(name, talking):
    (played,), _ = scheduled(talking(), name, ["<answer>4</answer>"] * 5, row=SUM)
    assert [message["role"] for message in played.sample.messages] == ["user", "assistant"] * 2


def test_math_env(talking):
    answers = ["<answer>4</answer>", "<answer>3</answer>"]
    (played,), session = play(talking(), "--gym_env math_env --max_turns 5", answers, row=SUM, reward="")
    assert "why one and two" in session.prompt(0) and "why the cat" not in session.prompt(0)
    infos = played.sample.infos
    assert (infos["total_reward"], infos["step_rewards"], infos["gym_done"]) == (1, [0, 1], True)


GYM = """
    import asyncio, random
    from swift.plugin import ContextManager, Env, context_managers, envs
    closed = []
    class Faulty(Env):
        async def reset(self, config):
            assert self.env_config["fault"] != "reset"
            drawn = random.random() if self.env_config["fault"] == "unseeded" else config.data_dict["seed"]
            return f"room {drawn}", {}, ""
        async def step(self, action):
            assert self.env_config["fault"] != "step"
            await asyncio.sleep(1000 * (self.env_config["fault"] == "hang"))
            return f"room {len(action)}", 0.5, self.env_config["fault"] == "done", {}
        async def close(self):
            closed.append(self)
    class LastOnly(ContextManager):
        def manage_context(self, history, trajectory_id):
            return history[-1:]
    envs["faulty"], context_managers["last"] = Faulty, LastOnly
"""


@pytest.mark.parametrize("fault", ["done", "max_turns", "reset", "step", "hang", "engine", "unseeded"])
def test_an_env_is_closed_once_on_every_way_out(fault, talking, capsys):
    flags = f"--external_plugins {write('gym.py', GYM)} --use_gym_env true --max_turns 2 --tool_timeout 0.3"
    row = QUESTION | {"env_config": {"name": "faulty", "fault": fault}}
    if fault == "engine":
        with pytest.raises(RuntimeError):
            play(talking(), flags, ["a", RuntimeError()], "ab", row=row)
    else:
        played, _ = play(talking(), flags, "ab", "ab", row=row)
        assert bool(played[0].error) == (fault in ("reset", "step", "hang"))
        EpisodeMonitor().reason_to_stop(played, None)
        assert ("start differently" in capsys.readouterr().err) == (fault == "unseeded")
    closed = sys.modules["gym"].closed
    assert len(closed) == len(set(closed)) == 2


def test_a_context_manager_gives_each_turn_its_own_sequence(talking):
    flags = f"--external_plugins {write('gym.py', GYM)} --gym_env faulty --context_manager last --max_turns 3"
    (played,), session = play(talking(), flags, ["red", "blue", "yes"], row=QUESTION | {"env_config": '{"fault": 0}'})
    assert "blue" not in session.prompt(2) and len(played.episode.sequences) == 3
    assert trained_text(played, session.tokenizer) == f"red{END}blue{END}yes{END}"


def test_the_trainer_takes_the_scheduler_that_its_server_names(capsys):
    line = (
        "rlhf --rlhf_type grpo --model m --dataset d --use_vllm true --vllm_mode server --vllm_server_pass_dataset true"
    )
    named = {"server": {"episodes": {"gym_env": "math_env", "max_turns": 3}}}
    options = with_server_agent(parse(shlex.split(f"{line} --max_turns 5")), named)
    assert (options.multi_turn_scheduler, options.use_gym_env, options.max_turns) == ("gym_scheduler", True, 5)
    assert "--max_turns" not in capsys.readouterr().err
    with_server_agent(parse(shlex.split(f"{line} --max_turns 5")), {"server": {}})
    assert "--max_turns: no effect" in capsys.readouterr().err


SERVER = "--use_vllm true --vllm_mode server --vllm_server_host 127.0.0.1"
GRPO = "rlhf --rlhf_type grpo --model m --dataset d --train_type full"


@pytest.mark.parametrize(
    "line",
    [
        "rollout --model m --max_turns 3 --multi_turn_scheduler gym_scheduler --use_gym_env true --gym_env math_env",
        f"{GRPO} {SERVER} --vllm_server_pass_dataset true --loss_scale default --beta 0",
        "rollout --model m --vllm_use_async_engine true --external_plugins p.py --multi_turn_scheduler own "
        "--enable_thinking false --max_length 8192",
        f"{GRPO} {SERVER} --reward_funcs accuracy --multi_turn_scheduler thinking_tips_scheduler --max_turns 3",
        f"{GRPO} --use_vllm true --vllm_mode colocate --use_gym_env true --multi_turn_scheduler own --max_turns 20 "
        "--external_plugins p.py",
        f"{GRPO} --reward_funcs accuracy --multi_turn_scheduler math_tip_trick --completion_length_limit_scope total",
    ],
)
def test_the_flags_of_ms_swifts_recipes_resolve(line):
    assert main([*line.split(), "--print_config"]) == 0


OPENENV_SERVER = """
    import sys, uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State, create_app
    class Guess(Action):
        message: str
    class Hint(Observation):
        hint: str
    class Guessing(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        def reset(self, seed=None, episode_id=None, **kwargs):
            return Hint(hint=f"seed {seed}")
        def step(self, action, **kwargs):
            return Hint(hint="no", reward=float(action.message == "cat"), done=action.message == "cat")
        @property
        def state(self):
            return State()
    app = create_app(Guessing, Guess, Hint, max_concurrent_envs=2)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("openenv"), reason="openenv needs an older mcp than the other tests do")
def test_a_real_openenv_server(talking):
    port = free_port()
    server = subprocess.Popen([sys.executable, write("server.py", OPENENV_SERVER), str(port)])
    try:
        while server.poll() is None:
            try:
                requests.get(f"http://127.0.0.1:{port}/health", timeout=5)
                break
            except requests.ConnectionError:
                time.sleep(0.3)
        row = QUESTION | {"env_config": {"base_url": f"http://127.0.0.1:{port}"}}
        flags = "--multi_turn_scheduler openenv_scheduler --use_gym_env true --max_turns 2"
        for _ in range(2):  # the server has room for the second pair only if the first was closed
            played, session = play(talking(), flags, ["dog", '{"message": "cat"}'], ["dog", "dog"], row=row)
            assert [(each.error, each.sample.infos.get("total_reward")) for each in played] == [(None, 1), (None, 0)]
            assert "seed 7" in session.prompt(0) and '"hint": "no"' in session.prompt(1)
    finally:
        server.kill()
        server.wait()
