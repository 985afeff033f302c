"""Each architecture trains SFT, DPO and GRPO as plain transformers would. What ran is its row in docs/models.md."""

import re

import pytest

from tests.architectures import ARCHITECTURES, WITH_VLLM
from tests.conftest import ROOT
from tests.vision.compare import compare

PAGE = (ROOT / "docs" / "models.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_an_architecture_trains_as_its_row_says(architecture, request, tmp_path, capsys):
    folder, data = architecture.folder(request), architecture.data(tmp_path)
    trainers = [
        compare(method, folder, data, f"--gradient_checkpointing {method == 'dpo'}", architecture.rows)
        for method in ("sft", "dpo", "grpo")
    ]
    (mode,) = {trainer.runner.mode for trainer in trainers}
    fallbacks = {line for line in capsys.readouterr().err.splitlines() if "Falling back" in line}
    assert len(fallbacks) == (0 if mode.packed else 1)

    layers = re.search(r"its (\w+) layers cannot be packed", "".join(fallbacks))
    cells = [
        architecture.title,
        "yes",
        "yes" if trainers[0].runner.vision else "-",
        f"no: `{layers[1]}`" if layers else "yes",
        "yes" if mode.share_prefix else "no",
        "shared cache" if trainers[2].method.generation.engine.shared else "the model's cache",
        "tested" if str(architecture) in WITH_VLLM else "-",
    ]
    row = f"| {' | '.join(cells)} |\n"
    assert row in PAGE, f"put this row into docs/models.md: {row}"


def test_the_page_has_no_other_rows():
    assert re.findall(r"^\| (.+?) \| yes \|", PAGE, re.MULTILINE) == [each.title for each in ARCHITECTURES]
