import pytest
import torch

from swiftrl.rollout.vllm.isolation import EngineStream


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_vllm_and_the_trainer_each_stay_on_their_own_stream():
    trainers, engines, engine_stream = torch.cuda.current_stream(), torch.cuda.Stream(), EngineStream(on_gpu=True)
    with engine_stream():
        torch.cuda.set_stream(engines)  # as vLLM does at its start
    assert torch.cuda.current_stream() == trainers
    with engine_stream():
        assert torch.cuda.current_stream() == engines
    assert torch.cuda.current_stream() == trainers


def test_each_change_of_stream_waits_for_the_one_before(monkeypatch):
    calls = ["default"]
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: next(call for call in calls[::-1] if call != "wait"))
    monkeypatch.setattr(torch.cuda, "set_stream", calls.append)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: calls.append("wait"))
    engine_stream = EngineStream(on_gpu=True)
    with engine_stream():
        torch.cuda.set_stream("vllm")
    with engine_stream():
        pass
    assert calls == ["default", "vllm", "wait", "default", "wait", "vllm", "wait", "default"]
