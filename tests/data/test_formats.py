import gzip
import hashlib
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from tropbench.data import Files, Mnist, as_images
from tropbench.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 6, 5), dtype=np.uint8)
LABELS = np.arange(20) % 2


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def keras_file(path, images=PIXELS, labels=LABELS):
    np.savez(path / "data.npz", x_train=images, y_train=labels, x_test=images[:4], y_test=labels[:4])
    return path / "data.npz"


def picture_folders(root, convert=lambda picture: picture, suffix=".png"):
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (root / ["chat", "été"][label]).mkdir(parents=True, exist_ok=True)
        convert(Image.fromarray(pixels)).save(root / ["chat", "été"][label] / f"{number:02}{suffix}", "PNG")
    return root


def labelled_set(*splits):
    return {
        (bytes(p.numpy()), int(label)) for split in splits for p, label in zip(split.pixels, split.labels, strict=True)
    }


EXPECTED = {(pixels.tobytes(), label) for pixels, label in zip(PIXELS, LABELS, strict=True)}


def test_the_bundled_mnist_is_the_standard_one():
    mnist = Mnist().load()
    assert (len(mnist.train), mnist.shape, mnist.classes) == (60_000, (1, 28, 28), 10)
    assert hashlib.md5(idx(mnist.test.pixels[:, 0].numpy())).hexdigest() == "2646ac647ad5339dbf082846283269ea"


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x[:, None], lambda x: x[..., None], np.asfortranarray])
@pytest.mark.parametrize(
    "number", [lambda x: x, lambda x: x.astype(">i4"), lambda x: x / 255, lambda x: np.float32(x) * np.float32(1 / 255)]
)
def test_every_layout_and_number_type_gives_the_same_data(tmp_path, layout, number):
    data = Files(keras_file(tmp_path, layout(number(PIXELS)))).load()
    assert torch.equal(data.train.pixels, torch.from_numpy(PIXELS[:, None])) and data.classes == 2


def test_colour_channels_first_or_last():
    colour = np.random.default_rng(0).random((2, 5, 4, 3))
    assert torch.equal(as_images(colour), as_images(colour.transpose(0, 3, 1, 2)))
    assert torch.equal(as_images(colour)[1, :, 2, 3], torch.tensor(colour[1, 2, 3]).float())


@pytest.mark.parametrize("labels", [LABELS[:, None], np.eye(2)[LABELS], LABELS.astype(float)])
def test_labels_as_a_column_one_hot_or_float(tmp_path, labels):
    assert Files(keras_file(tmp_path, labels=labels)).load().train.labels.tolist() == LABELS.tolist()


def test_our_layout_is_split_into_disjoint_parts(tmp_path):
    np.savez(tmp_path / "own.npz", images=PIXELS, labels=LABELS)
    data = Files(tmp_path / "own.npz").load()
    assert (len(data.train), len(data.test)) == (16, 4) and labelled_set(data.train, data.test) == EXPECTED


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("{}-idx{}-ubyte", bytes),
        ("{}.idx{}-ubyte", bytes),
        ("{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-idx{}-ubyte.gz", bytes),
    ],
)
def test_idx_files_packed_or_not(tmp_path, name, pack):
    for part in ("train", "t10k"):
        (tmp_path / name.format(f"{part}-images", 3)).write_bytes(pack(idx(PIXELS)))
        (tmp_path / name.format(f"{part}-labels", 1)).write_bytes(pack(idx(LABELS)))
    assert labelled_set(Files(tmp_path).load().test) == EXPECTED
    cut = tmp_path / name.format("train-images", 3)
    cut.write_bytes(cut.read_bytes()[:-9])
    with pytest.raises(InputError, match="train-images"):
        Files(tmp_path).load()


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P", "16-bit"])
def test_picture_folders_in_any_mode(tmp_path, mode):
    def convert(picture):
        return Image.fromarray(np.asarray(picture) * np.uint16(257)) if mode == "16-bit" else picture.convert(mode)

    picture_folders(tmp_path, convert, ".PNG")
    for litter in (".DS_Store", "chat/Thumbs.db", "chat/._00.png"):
        (tmp_path / litter).write_text("x")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    data = Files(tmp_path).load()
    assert data.class_names == ("chat", "été") and labelled_set(data.train, data.test) == EXPECTED


def test_train_and_test_folders_are_kept_apart(tmp_path):
    picture_folders(tmp_path / "train")
    picture_folders(tmp_path / "test", lambda picture: picture.point(lambda value: 255 - value))
    data = Files(tmp_path).load()
    assert labelled_set(data.train) == EXPECTED and len(data.test) == 20 and not labelled_set(data.test) & EXPECTED


def test_a_picture_of_another_size_is_named(tmp_path):
    Image.new("L", (9, 9)).save(picture_folders(tmp_path) / "chat" / "odd.jpg")
    with pytest.raises(InputError, match=r"odd\.jpg is \(9, 9\)"):
        Files(tmp_path).load()


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (PIXELS.astype(float), LABELS, r"\[0, 1\], got 0 to 255"),
        (PIXELS * np.nan, LABELS, "got nan"),
        (PIXELS // 128, LABELS, "0 or 1"),
        (PIXELS.reshape(20, -1), LABELS, "height, width"),
        (np.zeros((20, 3, 3, 3)), LABELS, "which axis"),
        (PIXELS, LABELS[:-1], "20 images but 19 labels"),
        (PIXELS, LABELS - 1, "whole numbers from 0"),
        (PIXELS, 0 * LABELS, "one class"),
        (PIXELS, LABELS.astype(object), "allow_pickle"),
    ],
)
def test_ambiguous_or_wrong_arrays_are_refused(tmp_path, images, labels, message):
    with pytest.raises(InputError, match=message):
        Files(keras_file(tmp_path, images, labels)).load()
