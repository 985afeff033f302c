"""The packed forward pass against the model's own logits, one sequence at a time, on seeded random prefix trees."""

import random
from dataclasses import replace
from itertools import chain

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from swiftrl.kernels.install import apply_kernels
from swiftrl.model.checkpointing import set_checkpointing
from swiftrl.model.head import LogProbHead
from swiftrl.model.load import causal_lm
from swiftrl.packing import attention, recurrence, tree
from swiftrl.packing.batch import pack
from swiftrl.packing.forward import forward, use_mode
from swiftrl.packing.mode import PADDED, ForwardMode
from swiftrl.packing.sequence import TokenSequence
from swiftrl.packing.sinks import add_sinks
from tests import flash_attention, tiny
from tests.running import assert_close

SHARED = ForwardMode(True, True)


def random_groups(rng, prefix=()):
    """Shuffled groups, with twins, one-token parts, tokens that are not learnt and sequences without outputs."""
    sequences = []
    for _ in range(rng.randint(1, 4)):
        prompt = list(prefix) + rng.choices(range(1, 5), k=rng.choice([1, 2, 7, 19]))
        for _ in range(rng.choice([1, 2, 5])):
            completion = rng.choices(range(1, 9), k=rng.choice([1, 2, 9, 14]))
            share = 0.85 if rng.random() < 0.85 else 0
            labels = [-100] * len(prompt) + [token if rng.random() < share else -100 for token in completion]
            sequences.append(TokenSequence.from_labels(prompt + completion, labels))
    rng.shuffle(sequences)
    return sequences


def random_tree(rng, depth, turn=(16, 24), start=()):
    """Conversations that branch after each turn. A turn's first token tells it from its siblings."""
    sequences = []
    for first in rng.sample(range(1, 9), rng.randint(1, 3)):
        ids = [*start, first, *rng.choices(range(1, 9), k=rng.randint(*turn))]
        if depth == 0 or rng.random() < 0.3:  # so some sequences are the start of others
            sequences.append(TokenSequence.from_completion(ids, [9]))
        if depth:
            sequences += random_tree(rng, depth - 1, turn, ids)
    rng.shuffle(sequences)
    return sequences


def plain_outputs(model, sequences):
    log_probs, entropies = [], []
    for sequence in sequences:
        positions = sequence.output_positions
        distributions = model(input_ids=torch.tensor([sequence.ids])).logits[0, positions].log_softmax(-1)
        log_probs.append(distributions[range(len(positions)), [sequence.ids[at + 1] for at in positions]])
        entropies.append(-(distributions.exp() * distributions).sum(-1))
    return torch.cat(log_probs), torch.cat(entropies)


def run(model, sequences, mode=SHARED):
    use_mode(causal_lm(model), mode)
    return forward(model, pack(sequences, mode, causal_lm(model)), LogProbHead(1.0, ("entropy",)))


def gradients(model, loss):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))


def assert_outputs_alike(packed, plain, sequences, seed, mode=SHARED):
    got = run(packed, sequences, mode)
    log_probs, entropy = plain_outputs(plain, sequences)
    assert got.batch.mask.sum(dim=1).tolist() == [len(sequence.output_positions) for sequence in sequences]
    assert_close(got.rows("log_probs")[got.batch.mask], log_probs, seed)
    assert_close(got.values["entropy"], entropy, seed)
    weights = torch.randn(log_probs.shape, generator=torch.Generator().manual_seed(seed))
    ours = gradients(packed, (got.values["log_probs"] * weights).sum())
    for name, theirs in gradients(plain, (log_probs * weights).sum()).items():
        assert_close(ours[name], theirs, (seed, name))


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma3", "moe", "gpt2"])
def test_random_groups(family, lora):
    plain, packed = tiny.model(family, lora), tiny.model(family, lora)
    for seed in range(8):
        sequences = random_groups(random.Random(f"{family}{lora}{seed}"))
        for mode in (SHARED, ForwardMode(True) if seed else PADDED):
            assert_outputs_alike(packed, plain, sequences, seed, mode)


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt2"])
def test_trees_of_any_depth(family, monkeypatch):
    plain, packed = tiny.model(family, lora=True), tiny.model(family, lora=True)
    monkeypatch.setattr(tree, "MIN_SHARED_TOKENS", 2)
    for seed in range(8):
        monkeypatch.setattr(attention, "LONG", 4 if seed % 2 else 512)  # half of them take the path of long completions
        monkeypatch.setattr(attention, "CPU_BLOCK", 3 + seed)
        assert_outputs_alike(packed, plain, random_groups(random.Random(seed), range(9, 9 + seed * 3)), seed)
        assert_outputs_alike(packed, plain, random_tree(random.Random(seed), seed % 4, turn=(2, 6)), seed)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("family", [*tiny.MECHANISMS, "granite_hybrid"])
def test_each_mechanism_on_trees_of_any_depth(family, lora, monkeypatch):
    """Segments of one token are shorter than a convolution's reach, and long ones are scanned apart from the short."""
    plain, packed = tiny.model(family, lora), tiny.model(family, lora).train()
    monkeypatch.setattr(tree, "MIN_SHARED_TOKENS", 1)
    monkeypatch.setattr(recurrence, "CHUNK_TOKENS", 2)
    for seed in range(4):
        monkeypatch.setattr(attention, "LONG", 4 if seed % 2 else 512)
        set_checkpointing(causal_lm(packed), seed >= 2, {})
        assert_outputs_alike(packed, plain, random_groups(random.Random(seed), range(9, 9 + seed * 3)), seed)
        assert_outputs_alike(packed, plain, random_tree(random.Random(seed), 1 + seed % 3, turn=(0, 6)), seed)


@pytest.mark.parametrize("checkpointing", [True, False])
def test_sinks_in_the_variable_length_kernel(checkpointing, monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", flash_attention.varlen_attn)
    plain, packed = tiny.model("gpt_oss"), tiny.model("gpt_oss").train()
    set_checkpointing(packed, checkpointing, {})
    assert_outputs_alike(packed, plain, random_tree(random.Random(1), 2), 0, ForwardMode(True, True, varlen=True))


def test_sinks_in_a_real_flash_kernel():
    """torch has one for CPUs, whose backward pass reads the saved output and log-sum-exp as CUDA's does."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator, requires_grad=True) for shape in [(1, 2, 9, 8)] * 3 + [(2,)]]
    query, key, value, sinks = inputs
    output, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=0.5)
    ours = add_sinks(output[0].transpose(0, 1), log_sum_exp[0], sinks)
    logits = torch.cat([0.5 * query @ key.mT, sinks.view(1, 2, 1, 1).expand(1, 2, 9, 1)], dim=3)
    theirs = (logits.softmax(dim=3)[..., :-1] @ value)[0].transpose(0, 1)
    assert_close(ours, theirs)
    for got, expected in zip(*(torch.autograd.grad(x.square().sum(), inputs) for x in (ours, theirs)), strict=True):
        assert_close(got, expected)


def test_a_recurrent_layer_whose_forward_was_deleted_still_follows_the_tree():
    """With hub kernels on, transformers deletes it at every change between train and eval mode."""
    plain, packed = tiny.model("hybrid"), tiny.model("hybrid")
    sequences = random_tree(random.Random(1), 2)
    run(packed, sequences)
    del packed.model.layers[0].linear_attn.forward
    assert_outputs_alike(packed.train(), plain, sequences, 0)


def test_scans_come_after_their_parents_and_waste_little():
    for seed in range(100):
        nodes = tree.prefix_tree(random_tree(random.Random(seed), seed % 4, turn=(1, 600)), share_prefix=True)
        segments = [tree.Segment(node.end - node.start, node.parent) for node in nodes]
        scanned = [None]
        for batch in recurrence.scan_batches(segments):
            assert all(segments[index].parent in scanned for index in batch.segments)
            assert all(0.75 * batch.width - 64 <= segments[index].length <= batch.width for index in batch.segments)
            scanned += batch.segments
        assert sorted(scanned[1:]) == list(range(len(segments)))


@pytest.mark.parametrize("family", ["moe", "qwen3_5_moe", "gpt_oss", "llama4", "granite_hybrid"])
def test_the_router_loss_is_that_of_the_padded_batch(family):
    plain, packed = tiny.model(family), tiny.model(family)
    apply_kernels(packed)  # of which one would skip tokens in the last layer
    use_mode(packed, SHARED)
    for seed in range(3):
        sequences = [replace(s, in_router_loss=True) for s in random_groups(random.Random(seed), range(9, 29))]
        rows = [torch.tensor(s.ids if s.output_positions else s.ids[: s.prompt_length]) for s in sequences]
        ids, mask = (pad_sequence(each, batch_first=True) for each in (rows, list(map(torch.ones_like, rows))))
        logits = plain(input_ids=ids, attention_mask=mask, output_router_logits=True).router_logits
        expected = load_balancing_loss_func(logits, 4, plain.config.num_experts_per_tok, mask)
        batch = pack(sequences, SHARED, packed)
        got = forward(packed, batch, LogProbHead(), with_router_loss=True).values["aux_loss"]
        assert batch.inputs["input_ids"].numel() < mask.sum() or len(sequences) == 1
        assert_close(got, expected)
        pairs = (packed, got), (plain, expected)
        ours, theirs = (torch.autograd.grad(loss, model.get_input_embeddings().weight)[0] for model, loss in pairs)
        assert_close(ours, theirs)


def packed_tokens(sequences):
    return sum(node.end - node.start for node in tree.prefix_tree(sequences, share_prefix=True))


def trie_size(sequences):
    return len({tuple(s.ids[: end + 1]) for s in sequences for end in range(s.computed_length)})


def test_each_token_of_a_tree_is_computed_once():
    depths = set()
    for seed in range(100):
        sequences = random_tree(random.Random(seed), seed % 5)
        assert packed_tokens(sequences) == trie_size(sequences)
        segments = tree.prefix_tree(sequences, share_prefix=True)
        depths |= {len(tree.path_from_root(segments, index)) for index in range(len(segments))}
    assert max(depths) >= 5


def test_a_common_opening_is_shared_only_if_it_saves_more_than_the_prompts_keys_cost():
    def segments(opening):
        pair = [TokenSequence.from_completion([1] * 4000, [2] * opening + [end] * 9) for end in (3, 4)]
        return len(tree.prefix_tree(pair, share_prefix=True))

    assert (segments(20), segments(499), segments(500)) == (3, 3, 4)


@pytest.mark.parametrize("prefix", [0, 15, 30])
def test_the_row_holds_each_prompt_once_and_nothing_unneeded(prefix):
    for seed in range(200):
        sequences = random_groups(random.Random(seed), range(9, 9 + prefix))
        needed = [sequence for sequence in sequences if sequence.output_positions]
        prompts = {tuple(sequence.ids[: sequence.prompt_length]) for sequence in needed}
        completions = sum(sequence.output_positions[-1] - sequence.output_positions[0] for sequence in needed)
        spared = max(0, len(prompts) - 1) * prefix if prefix >= tree.MIN_SHARED_TOKENS else 0
        assert trie_size(sequences) <= packed_tokens(sequences) <= sum(map(len, prompts)) + completions - spared

        nodes = tree.prefix_tree(sequences, share_prefix=True)
        for index, sequence in enumerate(sequences):
            own = [sequences[node.members[0]].ids[node.start : node.end] for node in nodes if index in node.members]
            assert list(chain(*own)) == sequence.ids[: sequence.computed_length]


@pytest.mark.parametrize("mode", [SHARED, PADDED])
def test_a_micro_batch_without_sequences_gives_zero_gradients(mode):
    model = tiny.model("llama", lora=True)
    outputs = run(model, [], mode)
    assert outputs.batch.inputs["input_ids"].numel() == 1 and outputs.rows("log_probs").shape == (0, 1)
    assert not any(gradient.any() for gradient in gradients(model, outputs.rows("log_probs").sum()).values())


@pytest.mark.parametrize("family", ["mistral", "gemma4", *tiny.MECHANISMS])
def test_other_calls_compute_what_they_did(family):
    plain, prepared = tiny.model(family), tiny.model(family)
    use_mode(prepared, SHARED)
    ids = torch.arange(1, 41).view(2, 20)
    mask = (ids > 4) & (ids < 37)
    assert_close(*(model(input_ids=ids, attention_mask=mask).logits[mask] for model in (prepared, plain)))
    assert_close(*(model(input_ids=ids, logits_to_keep=3).logits for model in (prepared, plain)))


def test_a_head_with_a_bias():
    plain, packed = tiny.model("qwen2"), tiny.model("qwen2")
    for model in (plain, packed):
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-2, 2, tiny.VOCABULARY))
    assert_outputs_alike(packed, plain, random_groups(random.Random(0)), 0)
