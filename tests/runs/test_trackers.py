"""TensorBoard, wandb, swanlab and MLflow, offline."""

import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import tiny
from tests.running import argv, logged, swiftrl


@pytest.mark.slow
def test_each_receives_a_runs_losses(model_folder):
    data = tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8))
    flags = "--max_steps 3 --add_version false --report_to tensorboard wandb swanlab mlflow --swanlab_project mine"
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}
    offline |= {"MLFLOW_TRACKING_URI": Path("mlruns").resolve().as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    done = swiftrl(
        argv("sft", model_folder(), data, f"{flags} --swanlab_workspace team --swanlab_mode offline"), **offline
    )
    assert done.returncode == 0, done.stderr[-3000:]
    losses = logged(Path("out"), "loss")
    assert len(losses) == 3
    (events,) = Path("out/runs").iterdir()
    assert [event.value for event in EventAccumulator(str(events)).Reload().Scalars("train/loss")] == pytest.approx(
        losses
    )

    (file,) = Path("mlruns").glob("*/*/metrics/loss")
    assert [float(line.split()[1]) for line in file.read_text().splitlines()] == pytest.approx(losses)
    assert "name: swiftrl" in (file.parents[2] / "meta.yaml").read_text()

    from swanlab.converter.wb.wbdatastore import WBDataStoreReader
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record as SwanlabRecord
    from swanlab.sdk.internal.core_python.store import DataStoreReader
    from wandb.proto.wandb_internal_pb2 import Record as WandbRecord

    sent = stored(DataStoreReader(), "swanlog/*/*.swanlab", SwanlabRecord)
    assert [record.scalar.value.number for record in sent if record.scalar.key == "train/loss"] == pytest.approx(losses)
    assert (sent[0].start.project, sent[0].start.workspace) == ("mine", "team")
    sent = stored(WBDataStoreReader(), "wandb/offline-*/*.wandb", WandbRecord)
    items = [item for record in sent for item in record.history.item if "train/loss" in (item.key, *item.nested_key)]
    assert [json.loads(item.value_json) for item in items] == pytest.approx(losses)
    (run,) = (record.run for record in sent if record.HasField("run"))
    assert (run.project, Path(run.display_name).name) == ("swiftrl", "out")


def stored(reader, pattern, kind):
    (file,) = Path().glob(pattern)
    reader.open(file)
    return list(map(kind.FromString, iter(reader.scan, None)))
