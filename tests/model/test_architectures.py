import pytest

from tests.architectures import ARCHITECTURES
from tests.vision.compare import compare


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_an_architecture(architecture, request, tmp_path, capsys):
    folder, data = architecture.folder(request), architecture.data(tmp_path)
    for method, checkpointing in (("sft", False), ("dpo", True), ("grpo", False)):
        trainer = compare(method, folder, data, f"--gradient_checkpointing {checkpointing}", architecture.rows)
    err = capsys.readouterr().err
    assert "Falling back" not in err, err
