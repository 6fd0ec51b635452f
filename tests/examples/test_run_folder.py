"""Whatever is in --out, and however a run is stopped, nothing is lost and the cause is named."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
import zipfile

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from .support import assert_same_model, at_each_step, call, classify, error_line, record_in, train

FLAGS = "--steps 5 --eval-every 0 --calibration-images 0"


@pytest.fixture(scope="module")
def runs(images, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    assert classify(images, root / "stopped", f"{FLAGS} --time-limit 1e-9") == 0
    assert classify(images, root / "finished", FLAGS) == 0
    return root


@pytest.fixture
def stopped(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "stopped")


@pytest.fixture
def refusal(images, capsys):
    """The one line with which a folder is refused, and left as it was."""

    def files(out):
        return {path.name: path.read_bytes() for path in out.iterdir() if path.name != ".lock"}

    def refuse(out):
        before = files(out)
        assert classify(images, out, FLAGS) == 1
        assert files(out) == before
        return error_line(capsys)

    return refuse


@pytest.mark.skipif(sys.platform != "linux", reason="workers are sheltered on Linux only")
@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_to_the_whole_job_saves_a_streamed_run(images, runs, tmp_path, number):
    earlier, signalled = set(multiprocessing.active_children()), []

    def signal_every_process(step, optimizer):
        if step == 1:
            signalled.extend(set(multiprocessing.active_children()) - earlier)
            pids = " ".join(str(pid) for pid in (os.getpid(), *(worker.pid for worker in signalled)))
            assert os.spawnlp(os.P_WAIT, "sh", "sh", "-c", f"kill -{number:d} {pids}; sleep 0.3") == 0
            assert all(worker.is_alive() for worker in signalled)

    flags = f"{FLAGS} --max-resident 0 --workers 2"
    with at_each_step(signal_every_process):
        assert classify(images, tmp_path, flags) == 130
    assert record_in(tmp_path)["step"] == 2
    assert len(signalled) == 2 and not any(worker.is_alive() for worker in signalled)
    assert classify(images, tmp_path, flags) == 0
    assert_same_model(tmp_path, runs / "finished")


def test_an_image_that_vanishes_does_not_take_the_steps_with_it(images, tmp_path, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    with at_each_step(lambda step, _: step == 2 and (data / "train/red/0.png").unlink()):
        assert classify(data, tmp_path / "out", "--steps 9 --eval-every 0 --max-resident 0") == 1
    assert "red/0.png" in error_line(capsys)
    assert torch.load(tmp_path / "out/checkpoint.pt", weights_only=True)["record"]["step"] >= 3


def test_a_run_killed_in_its_last_evaluation_keeps_its_training(images, runs, tmp_path):
    steps = []

    def die_after_training(*_):
        if len(steps) == 5:
            raise KeyboardInterrupt

    with at_each_step(lambda step, _: steps.append(step)):
        with register_module_forward_hook(die_after_training):
            assert classify(images, tmp_path, FLAGS) == 130
        assert classify(images, tmp_path, FLAGS) == 0
    assert len(steps) == 5
    assert_same_model(tmp_path, runs / "finished")


def test_one_flipped_bit_in_a_checkpoint_is_noticed(stopped, refusal):
    content = bytearray((path := stopped / "checkpoint.pt").read_bytes())
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size)
    content[largest.header_offset + largest.file_size // 2] ^= 1
    path.write_bytes(content)
    assert re.search(r"checkpoint\.pt.*checksum", refusal(stopped))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda checkpoint: torch.ones(3), "is not a checkpoint"),
        (lambda checkpoint: checkpoint["model"], "is not a checkpoint"),
        (lambda checkpoint: {"format_version": 2, "settings": {}, "encoder": {}}, "another of its files"),
        (lambda checkpoint: torch.nn.Linear(1, 1), "cannot read"),
        (lambda checkpoint: checkpoint | {"format_version": 9}, "format version 9"),
        (lambda checkpoint: checkpoint | {"record": None}, "not a record"),
        (lambda checkpoint: checkpoint | {"model": {}}, "does not fit the network"),
    ],
)
def test_a_wrong_file_as_checkpoint_is_named(stopped, refusal, change, message):
    path = stopped / "checkpoint.pt"
    torch.save(change(torch.load(path, weights_only=True)), path)
    assert message in refusal(stopped)


def test_a_network_without_its_record_is_not_overwritten(images, runs, stopped, tmp_path, refusal, capsys):
    (alone := tmp_path / "alone").mkdir()
    for out in (alone, stopped):
        shutil.copy(runs / "finished/model.pt", out)
        assert re.search(r"model\.pt.*no record", refusal(out))
    (alone / "encoder.pt").write_bytes(b"hours of work")
    assert train(images, alone, "--steps 1") == 1
    assert "encoder.pt has no record" in error_line(capsys)
    assert (alone / "encoder.pt").read_bytes() == b"hours of work"


def test_either_of_record_and_checkpoint_may_be_lost(images, runs, stopped, tmp_path, capsys):
    other = shutil.copytree(stopped, tmp_path / "other")
    (stopped / "record.json").unlink()
    (other / "checkpoint.pt").unlink()
    for out, message in ((stopped, "step 1"), (other, "no checkpoint")):
        assert classify(images, out, FLAGS) == 0
        assert message in capsys.readouterr().err
        assert_same_model(out, runs / "finished")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": None}, "settings cannot be null"),
        ({"settings": {"T": "five"}}, 'settings.T cannot be "five"'),
        ({"settings": {"norm": "layernorm"}}, "the norm 'layernorm'"),
        ({"settings": {"colour": 1}}, "does not know: colour"),
        ({"data": {"name": "x"}}, "lacks data.classes"),
        ({"chance": None}, "chance cannot be null"),
        ({"step": "1"}, "step cannot be"),
        ({"sittings": [7]}, "sittings[0] cannot be 7"),
        ({"status": "finished"}, "final cannot be null"),
        ({"status": "finished", "final": {"running": {"top1": "high"}}}, "final.running.top1 cannot be"),
        ({"format": "whiten-ssl-record"}, "another example"),
    ],
)
def test_a_damaged_record_is_named(stopped, refusal, capsys, change, message):
    (stopped / "record.json").write_text(json.dumps(record_in(stopped) | change))
    assert message in refusal(stopped)
    assert call("report.py", stopped, "--out", stopped, example="classification") == 1
    assert message in error_line(capsys)
