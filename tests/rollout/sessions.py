"""Adding requests to an engine while it is decoding others."""

import random

from tests.running import assert_close


def assert_same_when_added_later(engine, requests, sampling, seed):
    """Add each request at a random step, and compare with all at once. Ranks that call this step equally often."""
    rng, steps = random.Random(seed), 12
    arrivals = [rng.randrange(steps) for _ in requests]
    request_ids, outputs = {}, []
    with engine.session(sampling) as session:
        for step in range(steps):
            for index, request in enumerate(requests):
                if arrivals[index] == step:
                    request_ids[index] = session.add_request(request)
            outputs += session.step()
        while session.has_unfinished():
            outputs += session.step()
    assert sorted(output.request_id for output in outputs) == sorted(request_ids.values())
    groups = {output.request_id: output.completions for output in outputs}
    completions = [completion for index in range(len(requests)) for completion in groups[request_ids[index]]]
    assert len(completions) == sum(request.count for request in requests)
    for completion, expected in zip(completions, engine.generate(requests, sampling), strict=True):
        assert (completion.token_ids, completion.truncated) == (expected.token_ids, expected.truncated)
        assert_close(completion.log_probs, expected.log_probs)


def assert_streams(engine, request, sampling):
    """`request` streams one completion, and has no stop token."""
    outputs = []
    (completion,) = engine.generate([request], sampling, outputs.append)
    prefixes = [completion.token_ids[:length] for length in range(1, request.max_tokens + 1)]
    assert [output.completions[0].token_ids for output in outputs] == prefixes
    assert [output.finished for output in outputs] == [False] * (request.max_tokens - 1) + [True]
