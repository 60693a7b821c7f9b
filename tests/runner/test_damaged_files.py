"""Every file that a command reads, damaged as copies and downloads damage files."""

import shutil

import numpy as np
import pytest

CLEAN = ["clean.fit=100", "clean.threshold=100", "clean.test=10"]
DAMAGES = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "a hole": lambda content: content[: len(content) // 2] + bytes(400) + content[len(content) // 2 + 400 :],
    "an error page": lambda content: b"<!DOCTYPE html><title>404 Not Found</title>",
}


def assert_refused_when_damaged(cli, path, *commands, damages=DAMAGES):
    whole = path.read_bytes()
    for name in damages:
        path.write_bytes(DAMAGES[name](whole))
        for words in commands:
            ran = cli(*words)
            assert ran.refused(path.name) and "pickle" not in ran.stderr, (name, words, ran.stderr)
    path.write_bytes(whole)


def test_a_checkpoint(cli, tiny, tmp_path):
    path = tmp_path / "copy.safetensors"
    shutil.copy(cli("train", *tiny).metrics["checkpoint"], path)
    commands = (
        [command, f"checkpoint={path}"] for command in ("train", "attack", "audit", "certify", "detect", "bisector")
    )
    assert_refused_when_damaged(cli, path, *commands)


def test_a_data_set(cli, tmp_path):
    path, noise = tmp_path / "data.npz", np.random.default_rng(0)
    np.savez(path, images=noise.random((20, 28, 28)), labels=np.arange(20) % 2)
    commands = (
        [command, "data=files", f"data.path={path}"] for command in ("train", "attack", "audit", "certify", "detect")
    )
    assert_refused_when_damaged(cli, path, *commands)


def test_a_run_folder(cli):
    folder = cli("bisector", "--dim", 4).folder
    assert_refused_when_damaged(cli, folder / "result.json", ["report", folder])
    assert_refused_when_damaged(cli, folder / "settings.json", ["bisector", "--dim", 4, "resume=true", f"out={folder}"])


@pytest.fixture
def images(tmp_path):
    noise = np.random.default_rng(0).random((4, 28, 28))
    np.save(tmp_path / "images.npy", noise)
    np.savez(tmp_path / "images.npz", noise)
    return tmp_path / "images.npz"


def test_images_to_score(cli, tiny, images):
    assert_refused_when_damaged(cli, images, ["detect", *tiny, f"images={images}"])
    # A .npy file has no checksum, and a hole in it reads as black pixels.
    bare = images.with_suffix(".npy")
    assert_refused_when_damaged(cli, bare, ["detect", *tiny, f"images={bare}"], damages=DAMAGES.keys() - {"a hole"})


@pytest.mark.parametrize(
    ("detector", "array"),
    [(["detector=profile", "detector.views=100"], "spreads"), (["detector=denoising", "detector.steps=2"], "weight2")],
)
def test_a_fitted_detector(cli, tiny, images, detector, array):
    path = cli("detect", *tiny, *CLEAN, *detector, f"images={images}").folder / "detector.npz"
    words = ["detect", *tiny, f"images={images}", f"fitted={path}"]
    assert_refused_when_damaged(cli, path, words)
    with np.load(path) as arrays:
        rest = {name: arrays[name] for name in arrays if name != f"state.{array}"}
    np.savez(path, **rest)
    assert cli(*words).refused("detector.npz", f"lacks '{array}'")
