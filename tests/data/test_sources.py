import pickle
import struct
import urllib.error
import urllib.request

import numpy as np
import pytest
import scipy.io
import torchvision

from tropbench.data import Cifar10, Cifar100, FashionMnist, Kmnist, Svhn
from tropbench.errors import InputError

COLOUR = np.random.default_rng(0).integers(0, 256, (10, 3, 32, 32), dtype=np.uint8)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)


@pytest.mark.parametrize("source", [FashionMnist, Kmnist, Cifar10, Cifar100, Svhn])
def test_offline_the_error_says_which_files_go_where(tmp_path, source):
    with pytest.raises(InputError) as refusal:
        source(tmp_path).load()
    assert f"put {source.files} under {tmp_path}" in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(("source", "folder"), [(FashionMnist, "FashionMNIST"), (Kmnist, "KMNIST")])
def test_idx_files_in_the_cache_are_used(tmp_path, source, folder):
    (raw := tmp_path / folder / "raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 10, 32, 32) + COLOUR[:, 0].tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 10) + bytes(range(10)))
    assert np.array_equal(source(tmp_path).load().test.pixels, COLOUR[:, :1])
    assert [path.name for path in tmp_path.iterdir()] == [folder], "the cache may be read-only"


def test_cifar10_and_svhn_come_channels_first(tmp_path, monkeypatch):
    for module in (torchvision.datasets.cifar, torchvision.datasets.svhn, torchvision.datasets.utils):
        monkeypatch.setattr(module, "check_integrity", lambda *args: True)
    (batches := tmp_path / "cifar-10-batches-py").mkdir()
    for name in ["test_batch", "batches.meta", *(f"data_batch_{number}" for number in range(1, 6))]:
        batch = {"data": COLOUR.reshape(10, -1), "labels": list(range(10)), "label_names": list("abcdefghij")}
        (batches / name).write_bytes(pickle.dumps(batch))
    for part in ("train", "test"):
        # SVHN calls the digit 0 class 10.
        scipy.io.savemat(tmp_path / f"{part}_32x32.mat", {"X": COLOUR.transpose(2, 3, 1, 0), "y": [10, *range(1, 10)]})
    for source in (Cifar10, Svhn):
        test = source(tmp_path).load().test
        assert np.array_equal(test.pixels, COLOUR) and test.labels.tolist() == list(range(10))
