import shutil
import signal
import subprocess
import sys
import time

import filelock
import pytest
import torch

from experiment_kit.atomic import atomic_write

from .support import (
    EXAMPLE,
    at_each_step,
    child_environment,
    error_line,
    record_in,
    train,
    train_command,
    weights_in,
)


def assert_same_run(first, second):
    torch.testing.assert_close(weights_in(first), weights_in(second), rtol=0, atol=0)
    for part in ("losses", "curve", "final"):
        assert record_in(first)[part] == record_in(second)[part]


def test_a_run_records_its_settings_versions_and_results_and_is_not_repeated(images, tmp_path, capsys):
    flags = "--method byol --whiten iternorm --quick --epochs 2"
    assert train(images, tmp_path, flags) == 0
    record = record_in(tmp_path)
    assert (record["status"], record["step"], len(record["losses"])) == ("finished", 6, 6)
    assert record["settings"]["whiten"] == "iternorm" and record["data"]["name"] == "stripes"
    assert record["sittings"][0]["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert [point["epoch"] for point in record["curve"]] == [0, 1, 2]
    assert record["curve"][2]["loss"] == pytest.approx(sum(record["losses"][3:]) / 3)
    for statistics in ("running", "batch", "whitener"):
        assert record["final"][statistics]["knn_top1"] > 100 / 3
        assert record["final"][statistics]["linear_top5"] == 100
    assert str(images.parent) not in (tmp_path / "record.json").read_text()
    assert not (tmp_path / "checkpoint.pt").exists()

    assert train(images, tmp_path, flags) == 0
    assert record_in(tmp_path) == record
    capsys.readouterr()
    assert train(images, tmp_path, f"{flags} --seed 1") == 1
    assert "seed 0, not 1" in error_line(capsys)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--method dino --whiten swbn", marks=pytest.mark.slow),
        "--method swav --whiten iternorm --precision bfloat16",
    ],
)
def test_a_run_stopped_after_every_step_ends_as_an_unbroken_one(images, tmp_path, flags):
    flags += " --batch-size 12 --steps 4 --eval-every 1"
    assert train(images, tmp_path / "unbroken", flags) == 0
    for done, streaming in enumerate(["", "--max-resident 0"] * 2, start=1):
        assert train(images, tmp_path / "broken", f"{flags} --time-limit 1e-9 {streaming}") == 0
        assert record_in(tmp_path / "broken")["step"] == done
    assert len(record_in(tmp_path / "broken")["sittings"]) == 4
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.slow
def test_a_killed_run_ends_as_an_unbroken_one(images, tmp_path):
    flags, out = "--method byol --whiten iternorm --steps 20 --eval-every 2", tmp_path / "killed"
    command = train_command(images, out, f"{flags} --checkpoint-every 0")
    with subprocess.Popen(command, env=child_environment()) as process:
        while process.poll() is None and not ((out / "record.json").exists() and record_in(out)["step"] >= 4):
            time.sleep(0.01)
        process.kill()
    assert record_in(out)["status"] == "unfinished" and record_in(out)["step"] >= 4
    assert train(images, out, flags) == train(images, tmp_path / "unbroken", flags) == 0
    assert len(record_in(out)["sittings"]) == 2
    assert_same_run(out, tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_after_the_step(images, tmp_path, number):
    with at_each_step(lambda *_: signal.raise_signal(number)):
        assert train(images, tmp_path, "--method supervised --eval-every 0") == 130
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["record"]["step"] == 1


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as file:
        file.write(b"ne")
        raise OSError("disk full")
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_what_cannot_be_resumed_is_named_and_kept(images, tmp_path, capsys):
    data, out = shutil.copytree(images, tmp_path / "data"), tmp_path / "out"
    flags = "--method supervised --eval-every 0 --time-limit 1e-9"
    assert train(data, out, flags) == 0
    with filelock.FileLock(out / ".lock"):
        assert train(data, out, flags) == 1
    assert "another process" in error_line(capsys)
    (out / "checkpoint.pt").write_bytes(b"damaged")
    assert train(data, out, flags) == 1
    assert "checkpoint.pt" in error_line(capsys)
    (data / "train/red/0.png").unlink()
    assert train(data, out, flags) == 1
    assert "train 24, not 23" in error_line(capsys)
    assert record_in(out)["step"] == 1


def test_a_run_that_never_made_a_step_does_not_claim_its_folder(images, tmp_path, capsys):
    def run_out_of_memory(*args):
        raise torch.OutOfMemoryError

    flags = "--method supervised --eval-every 0 --steps 1"
    with at_each_step(run_out_of_memory):
        assert train(images, tmp_path, flags) == 1
    assert "out of memory" in error_line(capsys)
    assert train(images, tmp_path, f"{flags} --batch-size 4") == 0


def test_divergence_is_recorded(images, tmp_path, capsys):
    assert train(images, tmp_path, "--method supervised --lr 1e30 --steps 6 --eval-every 0") == 1
    assert "diverged" in error_line(capsys)
    assert record_in(tmp_path)["status"] == "diverged" and record_in(tmp_path)["losses"][-1] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--encoder resnet81", "did you mean"),
        ("--encoder test_convnext --norm swbn", "has none"),
        ("--encoder test_convnext --image-size 16", "change --image-size"),
        ("--encoder test_convnext --method dino --image-size 48", "cannot take 24 px"),
        ("--batch-size 32", "24 training image"),
        ("--T 21", "at most 20"),
        ("--lr nan", "above 0"),
        ("--epochs 1 --steps 1", "not allowed with"),
        ("--devices 3", "split evenly"),
        ("--devices 2 --whiten iternorm-published", "cannot synchronise"),
        ("--graph --whiten zca", "use zca-newton-schulz"),
        ("--whiten iternorm-published --whiten-group-size 4", "one group"),
        ("--graph", "needs a CUDA device"),
    ],
)
def test_bad_settings_are_named_in_one_line(images, tmp_path, capsys, flags, message):
    assert train(images, tmp_path, flags) == 1
    assert message in error_line(capsys)


@pytest.mark.slow
def test_two_processes_equal_one_on_the_whole_batch(images, tmp_path):
    """DINO on a ConvNeXt has no BatchNorm, so whitening is all that ties the images of a batch."""
    flags = "--encoder test_convnext --method dino --whiten iternorm --steps 4 --lr 1e-5 --eval-every 1"
    command = train_command(images, tmp_path / "two", f"{flags} --devices 2")
    subprocess.run(command, env=child_environment(), check=True, timeout=600)
    assert train(images, tmp_path / "one", flags) == 0
    one, two = record_in(tmp_path / "one"), record_in(tmp_path / "two")
    assert two["status"] == "finished" and two["losses"] == pytest.approx(one["losses"], rel=1e-4)
    for name in ("whitening.running_mean", "whitening.running_wm"):
        ours, expected = weights_in(tmp_path / "two")[name], weights_in(tmp_path / "one")[name]
        assert (ours - expected).norm() < 1e-3 * expected.norm()
    assert two["final"]["batch"]["std"] == pytest.approx(one["final"]["batch"]["std"], rel=1e-3)


@pytest.mark.slow
def test_importing_the_example_uses_no_network_and_keeps_the_standard_ssl():
    program = """
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print(event, arguments, flush=True)
        os._exit(1)
sys.addaudithook(refuse)
sys.path[:0] = sys.argv[1:]
import ssl, ssl_experiment.training
print(hasattr(ssl, "SSLContext"))
"""
    command = [sys.executable, "-c", program, str(EXAMPLE.parent), str(EXAMPLE)]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout == "True\n"
