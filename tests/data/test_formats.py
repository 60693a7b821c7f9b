import gzip
import hashlib
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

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
        (bytes(p.numpy()), int(label))
        for split in splits
        for p, label in zip(split.pixels[:], split.labels, strict=True)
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
    assert (
        len(data.train) + len(data.test) == 20 > 2 * len(data.test) > 0
        and labelled_set(data.train, data.test) == EXPECTED
    )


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


def test_every_picture_is_read_whatever_its_format_or_depth_and_the_rest_is_named(tmp_path):
    kinds = [("a.bmp", "BMP"), ("b.tiff", "TIFF"), ("deep/er/c.webp", "WEBP"), ("d.PGM", "PPM"), ("e", "PNG")]
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        name, kind = kinds[number % 5]
        (path := tmp_path / str(label) / str(number) / name).parent.mkdir(parents=True)
        Image.fromarray(pixels).save(path, kind, lossless=True)
    (tmp_path / "0" / "labels.csv").write_text("x")
    data = Files(tmp_path).load()
    assert labelled_set(data.train, data.test) == EXPECTED and data.passed_over == (str(tmp_path / "0" / "labels.csv"),)


@pytest.mark.parametrize("name", ["eval", "dev", "test_set", "Validation", "holdout"])
def test_a_test_folder_of_any_name_is_used(tmp_path, name):
    for folder in ("train", name):
        picture_folders(tmp_path / folder)
    assert {Path(source).parts[-3] for source in Files(tmp_path).load().test.sources} == {name}


def test_two_folders_that_could_be_the_test_set_are_named(tmp_path):
    for folder in ("train", "north", "south"):
        picture_folders(tmp_path / folder)
    with pytest.raises(InputError, match="north, south"):
        Files(tmp_path).load()


@pytest.mark.parametrize("inner", ["", "steam"])
def test_a_class_may_be_named_train(tmp_path, inner):
    (picture_folders(tmp_path) / "train").mkdir()
    for file in (tmp_path / "chat").iterdir():
        (tmp_path / "train" / inner).mkdir(exist_ok=True)
        file.rename(tmp_path / "train" / inner / file.name)
    (tmp_path / "chat").rmdir()
    assert Files(tmp_path).load().class_names == ("train", "été")


def test_pictures_of_mixed_sizes_are_resized_and_cropped_as_torchvision_does(tmp_path):
    picture_folders(tmp_path, lambda picture: picture.resize((9 + picture.getpixel((0, 0)) % 20, 17)))
    test = Files(tmp_path, size=7, crop=0.8).load().test
    usual = transforms.Compose([transforms.Resize(8), transforms.CenterCrop(7), transforms.ToTensor()])
    assert torch.equal(test.images(), torch.stack([usual(Image.open(source)) for source in test.sources]))
    assert Mnist(size=32, channels=3).load().test.images(slice(2)).shape == (2, 3, 32, 32)


def test_a_picture_is_read_only_when_it_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr("tropbench.data.pictures._SAMPLED", 2)
    (picture_folders(tmp_path / "test") / "chat" / "04.png").write_text("damaged")
    test = Files(tmp_path).load().test
    is_whole = torch.tensor(["04" not in Path(source).name for source in test.sources])
    assert len(test.images(is_whole)) == 19
    with pytest.raises(InputError, match=r"04\.png"):
        test.images()


@given(extra=st.integers(1, 19))
def test_adding_images_moves_none_between_training_and_test(tmp_path_factory, extra):
    path, more = tmp_path_factory.mktemp("held") / "own.npz", PIXELS[:extra] // 2
    np.savez(path, images=PIXELS, labels=LABELS)
    before = Files(path).load()
    np.savez(path, images=np.concatenate([more, PIXELS]), labels=np.r_[LABELS[:extra], LABELS])
    after = Files(path).load()
    assert labelled_set(before.train) <= labelled_set(after.train) and labelled_set(before.test) <= labelled_set(
        after.test
    )


@pytest.mark.parametrize("names", [("data_batch_1", "test_batch", "labels"), ("train", "test", "fine_labels")])
@pytest.mark.parametrize("binary", [False, True])
def test_cifars_batch_files(tmp_path, names, binary):
    rows = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)
    for name in names[:2]:
        if binary:
            labels = [[9, label][-len(names[2].split("_")) :] for label in (0, 1, 1, 0)]
            np.hstack([np.uint8(labels), rows]).tofile(tmp_path / f"{name}.bin")
        else:
            (tmp_path / name).write_bytes(pickle.dumps({b"data": rows, names[2].encode(): [0, 1, 1, 0]}, 2))
    (tmp_path / "batches.meta").write_bytes(pickle.dumps({"label_names": ["ship", "cat"]}))
    data = Files(tmp_path).load()
    assert np.array_equal(data.test.pixels.flatten(1), rows) and data.test.labels.tolist() == [0, 1, 1, 0]
    assert data.class_names == ("ship", "cat") and len(data.train) == 4


def test_a_batch_file_runs_no_code(tmp_path):
    (tmp_path / "test_batch").write_bytes(f"cbuiltins\nopen\n(V{tmp_path / 'ran'}\nVw\ntR.".encode())
    with pytest.raises(InputError, match="only arrays"):
        Files(tmp_path).load()
    assert not (tmp_path / "ran").exists()
