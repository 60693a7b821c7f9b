"""Real processes, really stopped."""

import resource
import signal
import subprocess
import sys
import time

import pytest

TROPBENCH = [sys.executable, "-m", "tropbench"]


def stopped(words, folder, once_exists, how):
    process = subprocess.Popen(
        [*TROPBENCH, *words],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not any(folder.glob(once_exists)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.send_signal(how)
    return process.communicate(timeout=60)[1]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_attack_resumes_to_the_same_result(cli, tiny, tmp_path, how):
    settings = [f"checkpoint={cli('train', *tiny).metrics['checkpoint']}", "gd=ddn", "gd.steps=20", "n=5", "msp=16"]
    stderr = stopped(["attack", *settings, "out=run"], tmp_path, "outputs/store/attacks/*/*.npz", how)
    assert not (tmp_path / "run" / "result.json").exists() and "Traceback" not in stderr
    assert ("resume=true" in stderr) == (how != signal.SIGKILL)

    assert cli("attack", *settings, "out=run").refused("resume=true")
    assert cli("attack", *settings, "out=run", "resume=true", "kappa=1").refused("kappa was 0.0, not 1.0")
    resumed, unbroken = cli("attack", *settings, "out=run", "resume=true"), cli("attack", *settings, "store=fresh")
    assert 0 < resumed.metrics["reused"] < 1
    assert (resumed.folder / "samples.csv").read_text() == (unbroken.folder / "samples.csv").read_text()


def test_ctrl_c_in_training_loses_only_the_epoch_in_hand(cli, tiny, tmp_path):
    settings = [*tiny[:2], "train.epochs=6", "train.images=700"]
    stderr = stopped(["train", *settings, "out=run"], tmp_path, "outputs/store/*/*.unfinished", signal.SIGINT)
    assert "interrupted" in stderr and not any(tmp_path.rglob("*.safetensors"))
    resumed, unbroken = cli("train", *settings, "out=run", "resume=true"), cli("train", *settings, "store=fresh")
    assert resumed.metrics["history"] == unbroken.metrics["history"]


def test_a_disk_that_takes_no_more_gives_one_line_and_leaves_earlier_files_whole(cli, tmp_path):
    words = ["bisector", "-m", "dim=3,4", "out=run", "resume=true"]
    before = (cli(*words).folder / "result.json").read_bytes()
    room = len(before) - 200
    full = subprocess.run(
        [*TROPBENCH, *words],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert full.returncode == 1 and "result.json" in full.stderr.splitlines()[-1] and "Traceback" not in full.stderr
    assert (tmp_path / "run" / "result.json").read_bytes() == before and not any(tmp_path.rglob("*.partial"))
