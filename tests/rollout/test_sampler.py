import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers as hf

from swiftrl.model.head import LogProbHead
from swiftrl.model.load import causal_lm
from swiftrl.packing.attention import has_varlen
from swiftrl.packing.batch import pack
from swiftrl.packing.forward import forward, use_mode
from swiftrl.packing.mode import PADDED, ForwardMode
from swiftrl.packing.sequence import TokenSequence
from swiftrl.rollout import decoding_graph, kv_cache, shared_decoder
from swiftrl.rollout.decoding_attention import DecodingAttention
from swiftrl.rollout.engine import Request, Sampling
from swiftrl.rollout.sample_tokens import sample_tokens
from swiftrl.rollout.sampler import Sampler
from tests import tiny
from tests.rollout.sessions import assert_same_when_added_later, assert_streams
from tests.running import assert_close

SHARED = ForwardMode(True, True)
STOPS = tuple(range(1, tiny.VOCABULARY, 25))  # so that rows end at different steps
PATHS = [(family, SHARED) for family in ("llama", "qwen2", "qwen3", "mistral", "gemma3", "moe", "gpt2")]
PATHS += [(family, SHARED) for family in tiny.MECHANISMS]
PATHS += [(family, PADDED) for family in ("llama", "mistral", "gemma2", "hybrid")]


def sampler(model, packing=SHARED, merge=True):
    base = causal_lm(model)
    use_mode(base, packing)
    built = Sampler(base, tiny.tokenizer(), packing, merge)
    assert built.self_check() is None
    return built


def requests(seed=0, most=45):
    rng = random.Random(seed)
    shapes = [(9, 3), (1, 1), (21, 4), (4, 2)]
    return [
        Request(rng.choices(range(2, tiny.VOCABULARY), k=length), count, most - index, 100 * index)
        for index, (length, count) in enumerate(shapes)
    ]


def prompts_of(batch):
    return [list(request.prompt_ids) for request in batch for _ in range(request.count)]


@pytest.mark.parametrize("penalty", [1.0, 1.3])
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize(("family", "packing"), PATHS)
def test_greedy_equals_generate(family, packing, lora, penalty):
    plain, batch = tiny.model(family, lora), requests()
    sampling = Sampling(temperature=0, repetition_penalty=penalty, stop_ids=STOPS)
    completions = iter(sampler(tiny.model(family, lora), packing).generate(batch, sampling))
    for request in batch:
        ids = torch.tensor([request.prompt_ids])
        expected = plain.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=request.max_tokens,
            eos_token_id=list(STOPS), pad_token_id=1, repetition_penalty=penalty,
        )[0, ids.size(1) :].tolist()  # fmt: skip
        for _ in range(request.count):
            completion = next(completions)
            assert completion.token_ids == expected
            assert completion.truncated == (expected[-1] not in STOPS)


@pytest.mark.parametrize(("family", "packing"), PATHS)
def test_log_probs_are_the_trainers_whatever_the_filters(family, packing):
    model, plain, batch = tiny.model(family, lora=True), tiny.model(family, lora=True), requests(1)
    batch.append(replace(batch[0], count=8, seed=999))
    sampling = Sampling(0.8, top_k=60, top_p=0.95, min_p=0.01, repetition_penalty=1.2, stop_ids=STOPS)
    completions = sampler(model, packing).generate(batch, sampling)
    lengths = [len(completion.token_ids) for completion in completions]
    assert len(set(lengths)) > 3
    assert max(lengths) > kv_cache.FIRST_CAPACITY
    for prompt, completion in zip(prompts_of(batch), completions, strict=True):
        ids = torch.tensor([prompt + completion.token_ids])
        logits = plain(input_ids=ids).logits[0, len(prompt) - 1 : -1]
        assert_close(completion.log_probs, (logits / 0.8).log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0])
        packed = pack([TokenSequence.from_completion(prompt, completion.token_ids, None)], packing, causal_lm(model))
        assert_close(completion.log_probs, forward(model, packed, LogProbHead(0.8)).values["log_probs"])


@pytest.mark.parametrize("packing", [SHARED, PADDED])
def test_one_prefill_a_prompt_and_no_step_for_a_finished_row(packing):
    model, batch, calls = tiny.model("llama"), requests(), []
    engine = sampler(model, packing)
    model.model.embed_tokens.register_forward_pre_hook(lambda module, args: calls.append(args[0].numel()))
    completions = engine.generate(batch, Sampling(stop_ids=STOPS))
    assert calls[0] == (9 + 1 + 21 + 4 if packing.packed else 4 * 21)
    assert sum(calls[1:]) == sum(len(completion.token_ids) - 1 for completion in completions)


def test_a_prefill_in_several_passes_gives_the_same_samples(monkeypatch):
    model, calls = tiny.model("mistral"), []
    engine = sampler(model)
    expected = engine.generate(requests(), Sampling())
    monkeypatch.setattr(shared_decoder, "PREFILL_TOKENS", 25)
    model.model.embed_tokens.register_forward_pre_hook(lambda module, args: calls.append(args[0].numel()))
    assert [c.token_ids for c in engine.generate(requests(), Sampling())] == [c.token_ids for c in expected]
    assert calls[:2] == [9 + 1, 21 + 4]


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "llama4", "hybrid"])
def test_a_system_prompt_is_prefilled_once(family):
    model, calls, sampling = tiny.model(family, lora=True), [], Sampling(stop_ids=STOPS)
    engine = sampler(model)
    batch = [replace(each, prompt_ids=[*range(30, 50), *each.prompt_ids]) for each in requests(most=6)]
    batch.append(replace(batch[1], prompt_ids=batch[1].prompt_ids[:20]))
    expected = [completion for request in batch for completion in engine.generate([request], sampling)]
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: calls.append(args[0].numel()))
    for engine.max_num_seqs in (None, 5):
        for completion, alone in zip(engine.generate(batch, sampling), expected, strict=True):
            assert completion.token_ids == alone.token_ids
            assert_close(completion.log_probs, alone.log_probs)
    assert calls[0] == 9 + 1 + 21 + 4 + (5 * 20 if family == "hybrid" else 20 + 1)  # a state cannot be rewound


def test_a_sample_depends_on_its_seed_alone():
    engine, batch, sampling = sampler(tiny.model("llama")), requests(), Sampling(stop_ids=STOPS)
    state = torch.get_rng_state()
    together = [completion.token_ids for completion in engine.generate(batch, sampling)]
    alone = [replace(request, count=1, seed=request.seed + i) for request in batch for i in range(request.count)]
    assert together == [engine.generate([request], sampling)[0].token_ids for request in alone]
    assert len(set(map(tuple, together))) == len(together)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("family", "packing"), [(f, p) for f in ("mistral", "hybrid") for p in (SHARED, PADDED)])
def test_a_sample_does_not_depend_on_when_it_was_added(family, packing):
    engine = sampler(tiny.model(family, lora=True), packing)
    for seed in range(3):
        assert_same_when_added_later(engine, requests(seed), Sampling(repetition_penalty=1.2, stop_ids=STOPS), seed)


@pytest.mark.parametrize(("family", "packing"), [("mistral", SHARED), ("hybrid", SHARED), ("llama", PADDED)])
def test_a_sample_does_not_depend_on_refilling(family, packing):
    model, calls = tiny.model(family, lora=True), []
    engine, sampling = sampler(model, packing), Sampling(repetition_penalty=1.2, stop_ids=STOPS)
    expected = engine.generate(requests(), sampling)
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: calls.append(args[0].shape))
    for limit in (1, 3, 4):
        engine.max_num_seqs = limit
        calls.clear()
        for completion, alone in zip(engine.generate(requests(), sampling), expected, strict=True):
            assert (completion.token_ids, completion.truncated) == (alone.token_ids, alone.truncated)
            assert_close(completion.log_probs, alone.log_probs)
        assert max(rows for rows, _ in calls) == limit
        if packing.packed:  # each prompt is prefilled once, and the batch is full until the last rows have started
            decoded = sum(len(completion.token_ids) - 1 for completion in expected)
            assert sum(rows * tokens for rows, tokens in calls) == 9 + 1 + 21 + 4 + decoded
            assert len(calls) <= 4 + (decoded + 10) / limit + 45


def test_a_row_does_not_inherit_a_nan_from_the_row_whose_place_it_takes():
    engine, batch = (
        sampler(tiny.model("llama")),
        [Request([5, 6], 1, 20, 0), Request([7], 1, 9, 1), Request([8], 1, 5, 2)],
    )
    expected, engine.max_num_seqs = engine.generate(batch, Sampling())[2], 2
    with engine.session(Sampling()) as session:
        for request in batch:
            session.add_request(request)
        while not session.step():
            pass
        for layer in session.batches[0].decoder.cache.layers:
            layer.values[1] = torch.nan
        while not (outputs := session.step()):
            pass
    assert_close(outputs[0].completions[0].log_probs, expected.log_probs)


def test_a_step_advances_every_batch_and_reports_a_request_as_it_finishes():
    with sampler(tiny.model("llama")).session(Sampling()) as session:
        long = session.add_request(Request([5, 6], 2, 4, 0))
        assert session.step() == []
        short = session.add_request(Request([7], 3, 2, 0))
        assert [[output.request_id for output in session.step()] for _ in range(3)] == [[], [short], [long]]
        assert not session.has_unfinished()


def test_a_later_request_joins_the_running_batch():
    model, calls = tiny.model("llama"), []
    with sampler(model).session(Sampling()) as session:
        model.model.embed_tokens.register_forward_pre_hook(lambda module, args: calls.append(tuple(args[0].shape)))
        session.add_request(Request([5, 6], 2, 9, 0))
        session.step()
        session.add_request(Request([7, 8, 9], 3, 9, 0))
        session.step()
        session.step()
    assert calls == [(1, 2), (2, 1), (1, 3), (5, 1)]


def play_episodes(engine, seed, rewinds, computed):
    """Episodes whose turns arrive at random times. Returns each turn, and the tokens that cannot be reused."""
    rng, turns, needed = random.Random(seed), [], 0
    firsts = [rng.choices(range(2, tiny.VOCABULARY), k=length) for length in (19, 6)]
    ready = {episode: (firsts[episode % 2], 4) for episode in range(5)}
    with engine.session(Sampling(0.8, stop_ids=STOPS)) as session:
        computed.clear()
        running = {}
        while ready or running:
            for episode in [episode for episode in ready if len(ready) == 5 or rng.random() < 0.4]:
                prompt, left = ready.pop(episode)
                request = Request(prompt, 1, rng.randint(1, 12), rng.getrandbits(20), episode=episode)
                running[session.add_request(request)] = request, left
            for output in session.step():
                (request, left), (completion,) = running.pop(output.request_id), output.completions
                turns.append((list(request.prompt_ids), completion))
                held = [*request.prompt_ids, *completion.token_ids[:-1]]
                needed += len(completion.token_ids) - 1
                if left == 1:
                    session.end_episode(request.episode)
                    continue
                kept = held[: rng.randint(1, len(held))] if rewinds else held
                new = rng.choices(range(2, tiny.VOCABULARY), k=rng.randint(1, 9))
                ready[request.episode] = kept + new, left - 1
                needed += len(new)
        assert not any(getattr(batch.decoder.cache, "paused", None) for batch in session.batches)
    return turns, needed + sum(map(len, firsts))


@pytest.mark.parametrize("rewinds", [False, True])
@pytest.mark.parametrize(("family", "packing"), [path for path in PATHS if path[1] == SHARED] + [("llama", PADDED)])
def test_a_turn_continues_from_the_kv_cache_of_the_turns_before(family, packing, rewinds):
    model, plain, computed = tiny.model(family, lora=True), tiny.model(family, lora=True), []
    engine = sampler(model, packing)
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: computed.append(args[0].numel()))
    for seed in range(2):
        turns, needed = play_episodes(engine, seed, rewinds, computed)
        for prompt, completion in turns:
            ids = torch.tensor([prompt + completion.token_ids])
            log_probs = (plain(input_ids=ids).logits[0, len(prompt) - 1 : -1] / 0.8).log_softmax(-1)
            assert_close(completion.log_probs, log_probs.gather(1, ids[0, len(prompt) :, None])[:, 0])
        if packing == SHARED and not (rewinds and family in ("hybrid", "nemotron_h", "lfm2")):
            assert len(turns) == 20 and sum(computed) <= needed


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_equal_turns_are_prefilled_once(family):
    model, computed, greedy = tiny.model(family), [], Sampling(temperature=0)
    engine, prompt = sampler(model), [5, 6, 7]
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: computed.append(args[0].numel()))
    with engine.session(greedy) as session:
        for _ in range(3):
            for episode in range(3):
                session.add_request(Request(prompt, 1, 2, 0, episode=episode))
            outputs = session.step() + session.step()
            last, prompt = prompt, [*prompt, *outputs[0].completions[0].token_ids, 8, 9]
    assert computed == [3, 3] * 3
    (alone,) = engine.generate([Request(last, 1, 2, 0)], greedy)
    for output in outputs:
        assert_close(output.completions[0].log_probs, alone.log_probs)


def test_a_request_that_streams_is_reported_at_every_token():
    assert_streams(sampler(tiny.model("llama")), Request([5, 6], 1, 5, 0, stream=True), Sampling())


def test_no_requests_give_no_completions():
    assert sampler(tiny.model("llama")).generate([], Sampling()) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampling_leaves_the_model_bit_identical(dtype):
    model = tiny.model("qwen2", lora=True).to(dtype).train()
    before, modules = {name: value.clone() for name, value in model.state_dict().items()}, list(model.modules())
    engine = sampler(model)
    for _ in range(3):
        engine.generate(requests(most=6), Sampling())
    with pytest.raises(IndexError):
        engine.generate([Request([10**6], 1, 4, 0)], Sampling())
    assert list(model.modules()) == modules
    assert all(module.training for module in modules)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("merge", [True, False])
def test_adapters_run_only_when_unmerged_and_updates_are_seen(merge):
    model, calls = tiny.model("llama", lora=True), []
    engine = sampler(model, merge=merge)
    causal_lm(model).model.layers[0].mlp.up_proj.lora_A["default"].register_forward_hook(lambda *_: calls.append(1))
    first = engine.generate(requests(most=6), Sampling())
    assert bool(calls) != merge
    tiny.perturb(model)
    assert engine.generate(requests(most=6), Sampling())[0].log_probs != first[0].log_probs


def test_stop_words_end_a_row_at_the_token_that_completes_them():
    engine, batch, decode = sampler(tiny.model("llama")), requests(), tiny.tokenizer().decode
    free = engine.generate(batch, Sampling())
    spans = [decode(c.token_ids[start : start + 3]) for c in free[:4] for start in range(3, 30)]
    words = tuple(text[1:] for text in spans if text.isascii() and text.isprintable() and len(text) > 3)[::3]
    stopped = engine.generate(batch, Sampling(stop_words=words))
    assert any(not completion.truncated for completion in stopped)
    for whole, cut in zip(free, stopped, strict=True):
        ends = [n for n in range(1, len(whole.token_ids) + 1) if any(w in decode(whole.token_ids[:n]) for w in words)]
        assert cut.token_ids == whole.token_ids[: ends[0] if ends else None]
        assert cut.truncated == (not ends)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.6),
        Sampling(top_k=5),
        Sampling(top_p=0.6),
        Sampling(min_p=0.2),
        Sampling(repetition_penalty=2.0),
        Sampling(1.4, top_k=12, top_p=0.8, min_p=0.1, repetition_penalty=1.5),
    ],
)
def test_tokens_follow_the_distribution_that_generate_samples_from(sampling):
    logits, history, count = (
        torch.randn(1, 40, generator=torch.Generator().manual_seed(0)),
        torch.arange(20)[None],
        4000,
    )
    filters = [hf.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))]
    filters += [hf.TemperatureLogitsWarper(float(sampling.temperature)), hf.TopKLogitsWarper(sampling.top_k or 40)]
    filters += [hf.TopPLogitsWarper(sampling.top_p), hf.MinPLogitsWarper(sampling.min_p)]
    expected = hf.LogitsProcessorList(filters)(history, logits).softmax(-1)[0]
    draws = torch.arange(count, dtype=torch.float64) / count  # an even grid, from exactly 0
    tokens = Counter(sample_tokens(logits.repeat(count, 1), history.repeat(count, 1), draws, sampling)[0].tolist())
    assert all(expected[token] > 0 for token in tokens)
    assert [tokens[token] / count for token in range(40)] == pytest.approx(expected.tolist(), abs=1.5 / count)


def test_a_shared_store_that_disagrees_gives_way_to_the_cache(monkeypatch):
    model = tiny.model("llama")
    engine = sampler(model)
    expected = engine.generate(requests(most=8), Sampling())
    by_group = DecodingAttention._by_group
    monkeypatch.setattr(DecodingAttention, "_by_group", lambda *args: 2 * by_group(*args))
    assert "off by" in engine.self_check()
    assert [c.token_ids for c in engine.generate(requests(most=8), Sampling())] == [c.token_ids for c in expected]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_decodes_from_the_shared_store(dtype):
    model = tiny.model("qwen3", lora=True).to("cuda", dtype)
    engine = sampler(model, ForwardMode(True, True, has_varlen(torch.device("cuda"), dtype)))
    assert len(engine.generate(requests(), Sampling(top_k=50, stop_ids=STOPS))) == 10
    assert engine.shared


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "hybrid"])
def test_a_gpu_reads_its_tokens_a_step_late_and_samples_the_same(family):
    model, computed = tiny.model(family, lora=True).to("cuda"), []
    plain, engine, sampling = tiny.model(family, lora=True), sampler(model), Sampling(stop_ids=STOPS)
    expected, engine.max_num_seqs = sampler(tiny.model(family, lora=True)).generate(requests(most=12), sampling), 4
    for completion, on_cpu in zip(engine.generate(requests(most=12), sampling), expected, strict=True):
        assert (completion.token_ids, completion.truncated) == (on_cpu.token_ids, on_cpu.truncated)
        assert_close(completion.log_probs, on_cpu.log_probs)
    for prompt, completion in play_episodes(engine, 0, False, computed)[0]:
        ids = torch.tensor([prompt + completion.token_ids])
        log_probs = (plain(input_ids=ids).logits[0, len(prompt) - 1 : -1] / 0.8).log_softmax(-1)
        assert_close(completion.log_probs, log_probs.gather(1, ids[0, len(prompt) :, None])[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "hybrid", "mistral"])
@pytest.mark.parametrize("at_once", [None, 70])
def test_cuda_graphs_sample_the_same_as_rows_finish_and_the_cache_grows(family, at_once, monkeypatch):
    monkeypatch.setattr(decoding_graph, "LENGTH_STEP", 24)
    monkeypatch.setattr(decoding_graph, "FEW_ROWS", 8)
    shapes, capture = [], decoding_graph.DecodingGraph._capture
    engine, rng = sampler(tiny.model(family, lora=True).to("cuda")), random.Random(0)
    monkeypatch.setattr(decoding_graph.DecodingGraph, "_capture", lambda *a: (shapes.append(a[2]), capture(*a)))
    batch = [
        Request(rng.choices(range(2, tiny.VOCABULARY), k=rng.randint(1, 30)), rng.randint(1, 9), 70 - 3 * n, 100 * n)
        for n in range(20)
    ]
    engine.max_num_seqs, sampling = at_once, Sampling(stop_ids=STOPS[:6])
    expected = sampler(tiny.model(family, lora=True)).generate(batch, sampling)
    for completion, on_cpu in zip(engine.generate(batch, sampling), expected, strict=True):
        assert completion.token_ids == on_cpu.token_ids
        assert_close(completion.log_probs, on_cpu.log_probs)
    assert engine.cuda_graphs and 3 < len(shapes) < 20 and len({shape.rows for shape in shapes}) > 2


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_a_model_that_waits_for_the_gpu_decodes_without_cuda_graphs(capsys):
    model = tiny.model("qwen2").to("cuda")
    model.model.norm.register_forward_pre_hook(lambda module, args: args if args[0].isfinite().all() else None)
    engine = sampler(model)
    assert engine.shared and not engine.cuda_graphs and "without CUDA graphs" in capsys.readouterr().err
    assert len(engine.generate(requests(), Sampling())) == 10


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_cuda_graphs_give_their_memory_back():
    engine, reserved = sampler(tiny.model("qwen2").to("cuda")), []
    for _ in range(4):
        engine.generate(requests(), Sampling())
        reserved.append(torch.cuda.memory_reserved())
    assert engine.cuda_graphs and reserved[3] <= reserved[1]
