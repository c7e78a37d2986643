import pickle
import urllib.error
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import write_image_directory
from torch import nn
from torchvision import datasets

import deap_nets as dn
from deap_nets.data import arrays, images, splitting
from deap_nets.problems.batches import Batch

X = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)


def test_splits_are_seeded_stratified_and_disjoint():
    x, y = np.arange(201.0)[:, None], np.array([0] * 150 + [1] * 50 + [2])
    data = dn.load_data((x, y))
    assert sorted(
        torch.cat([split.x for split in data.splits.values()]).flatten().tolist()
    ) == list(range(201))
    assert [split.y.bincount().tolist() for split in data.splits.values()] == [
        [90, 30, 1],
        [30, 10],
        [30, 10],
    ]
    assert (
        data.compute_fingerprint()
        == dn.load_data((x, y)).compute_fingerprint()
        != dn.load_data((x, y), split_seed=1).compute_fingerprint()
    )
    assert dn.load_data((x, y), test=0).test is None


@given(st.permutations(range(23)), st.integers(1, 60))
def test_rows_are_reordered_in_place(order, chunk):
    x = np.arange(46).reshape(23, 2)
    expected = x[order]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "CHUNK_ELEMENT_COUNT", chunk)
        splitting.reorder_in_place(x, np.array(order))
    np.testing.assert_array_equal(x, expected)


def test_a_pass_of_batches_sees_every_row():
    assert set(np.concatenate([Batch(4, 0, number).rows(10) for number in range(3)])) == set(
        range(10)
    )


@pytest.mark.parametrize("labels", [["no", "yes"], [-1, 1], [7, 10**12], [False, True], [1.0, 2.0]])
def test_predictions_have_the_original_labels(labels):
    y = np.array(labels)[Y]
    result = dn.evolve(nn.Linear(3, 2), dn.load_data((X, y)), generations=60)
    assert (result.predict(X) == y).mean() > 0.9


def test_integer_labels_keep_their_own_outputs_in_a_wider_model():
    result = dn.evolve(nn.Linear(3, 10), dn.load_data((X, 3 + 5 * Y)), generations=100)
    np.testing.assert_array_equal(result.predict(X), result.model(torch.tensor(X)).argmax(1))
    assert set(result.predict(X)) == {3, 8}


def test_a_torch_dataset_equals_its_arrays():
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    assert dn.load_data(dataset).compute_fingerprint() == dn.load_data((X, Y)).compute_fingerprint()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((np.where(X[4, 1] == X, np.nan, X), Y), r"x\[4, 1\] is NaN"),
        ((X.astype(float) * 1e300, Y), "too large"),
        ((X, Y[1:]), "100 rows"),
        ((X[:, 0], Y), "reshape"),
        ((X, np.where(Y, np.nan, 1)), "NaN"),
        ((X, [None, *"a" * 99]), r"y\[0\] is missing"),
        ((np.zeros((6, 2)), np.full((6, 2), "a")), "a column of 0 and 1"),
        ((X, np.arange(100)), "100 classes in 100 rows"),
        ((X, Y * 0), "two classes"),
        ((X[:3], [0, 1, 0]), "too few"),
        (([[1, 2], [3]], [0, 1]), "same shape"),
        ("mnsit", "nor a known data set"),
        (X, "Expected a name"),
    ],
)
def test_bad_data_is_refused(source, message):
    with pytest.raises(dn.InputError, match=message):
        dn.load_data(source)


def test_a_dataset_is_used_as_given():
    data = dn.Dataset(train=(X, Y + 1), validation=(X[:5], Y[:5] + 1))
    assert np.shares_memory(data.train.x.numpy(), X)
    with pytest.raises(dn.InputError, match="one output for each label"):
        dn.evolve(nn.Linear(3, 2), data)
    with pytest.raises(dn.InputError, match="Rows of validation"):
        dn.Dataset(train=(X, Y), validation=(X[:, :2], Y))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_an_archive_is_scaled_on_its_training_rows(tmp_path, dtype):
    x = (X * 1000 + 5000).astype(dtype)
    np.savez(tmp_path / "a.npz", X_train=x[:80], y_train=Y[:80], X_test=x[80:], y_test=Y[80:])
    data = dn.load_data(tmp_path / "a.npz")
    torch.testing.assert_close(
        torch.std_mean(data.train.x, 0, correction=0), (torch.ones(3), torch.zeros(3))
    )
    assert torch.equal(data.transform(x[80:]), data.test.x)
    assert ((data.train.x[:, 0] > data.transform([[5000, 0, 0]])[0, 0]) == data.train.y).all()


@pytest.mark.parametrize("axis", [1, 2])
def test_the_features_of_a_sequence_have_their_own_scales(tmp_path, axis):
    steps = np.random.default_rng(0).normal([20_000, 0.01], [500, 0.002], (100, 6, 2))
    x = np.moveaxis(steps, 2, axis)
    np.savez(tmp_path / "a.npz", x=x, y=Y)
    data = dn.load_data(tmp_path / "a.npz")
    assert data.train.x.std(dim=(0, 3 - axis)).tolist() == pytest.approx([1, 1], abs=0.01)
    dn.evolve("linear", data, generations=1, out=tmp_path / "run")
    assert dn.load_run(tmp_path / "run").transform(x).equal(data.transform(x))


def test_float_images_with_a_dark_border_have_one_scale(tmp_path):
    x = np.pad(np.random.default_rng(0).random((100, 4, 4)), [(0, 0), (2, 2), (2, 2)])
    x[0, 0, 0] = 0.3
    np.savez(tmp_path / "a.npz", x=x, y=Y)
    assert len(dn.load_data(tmp_path / "a.npz").transform.scale) == 1


def test_bad_archives_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]), y=[0])
    np.savez(tmp_path / "keys.npz", features=X)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "keys.npz").read_bytes()[:200])
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**4)}
        )
    for name, message in {
        "objects": "Python objects",
        "keys": "holds features",
        "cut": "damaged",
        "huge": "GB",
    }.items():
        with pytest.raises(dn.InputError, match=message):
            dn.load_data(tmp_path / f"{name}.npz")


def test_cifar10_is_read_in_its_official_format(tmp_path, monkeypatch):
    monkeypatch.setenv("DEAP_NETS_DATA", str(tmp_path))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()
    red = np.repeat(np.uint8([255, 0, 0]), 1024)
    for name, _ in datasets.CIFAR10.train_list + datasets.CIFAR10.test_list:
        (directory / name).write_bytes(
            pickle.dumps({"data": np.tile(red, (20, 1)), "labels": [*range(10)] * 2})
        )
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    data = dn.load_data("cifar10")
    assert [len(split.x) for split in data.splits.values()] == [80, 20, 20]
    assert data.train.x.mean(dim=(0, 2, 3)).tolist() == [1, -1, -1]
    assert data.target.get_class_names()[1] == "b"


def test_a_failed_download_names_the_directory(tmp_path, monkeypatch):
    def raise_url_error(*_, **__):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("DEAP_NETS_DATA", str(tmp_path))
    monkeypatch.setattr(datasets.mnist, "download_and_extract_archive", raise_url_error)
    with pytest.raises(dn.DeapNetsError, match="download of mnist failed") as caught:
        dn.load_data("mnist")
    assert str(tmp_path / "MNIST/raw") in str(caught.value)


def test_named_images_suit_flat_and_convolutional_models(digits):
    raw = np.arange(128).reshape(2, 8, 8) % 17
    for model in (nn.Linear(64, 10), nn.Sequential(nn.Conv2d(1, 10, 8), nn.Flatten())):
        result = dn.evolve(model, digits, generations=1)
        assert torch.equal(result.outputs(raw), result.outputs(raw.reshape(2, 64)))


def test_pixels_are_not_scaled_twice(digits):
    for scaled in (digits.test.x, (digits.test.x + 1) / 2):
        with pytest.raises(dn.InputError, match="scaled already"):
            digits.transform(scaled)


def test_an_image_directory_with_mixed_modes_and_stray_files(tmp_path):
    red = write_image_directory(tmp_path) / "red"
    Image.new("CMYK", (50, 9), (0, 255, 255, 0)).save(red / "cmyk.JPG")
    Image.new("RGBA", (5, 5), (0, 0, 0, 0)).save(red / "clear.PNG")
    Image.new("RGB", (5, 5), "red").convert("P").save(red / "palette.gif")
    Image.fromarray(np.full((5, 5), 2**15, np.uint16)).save(red / "deep.png")
    for stray in (red / "Thumbs.db", red / "._0.png", tmp_path / "notes.txt"):
        stray.write_text("not an image")
    data = dn.load_data(tmp_path, image_size=8)
    assert (data.classes, data.shape) == (["blue", "red"], (3, 8, 8))
    assert sum(len(split.x) for split in data.splits.values()) == 20
    colours = data.transform([red / name for name in ("cmyk.JPG", "clear.PNG", "deep.png")]).mean(
        dim=(2, 3)
    )
    np.testing.assert_allclose(colours, [[1, -1, -1], [1, 1, 1], [0, 0, 0]], atol=0.02)


def test_the_sides_of_a_wide_image_are_kept(tmp_path):
    pixels = np.zeros((8, 32), np.uint8)
    pixels[:, :4] = 255
    Image.fromarray(pixels).save(path := write_image_directory(tmp_path) / "red/wide.png")
    assert dn.load_data(tmp_path, image_size=8).transform(path)[0, 0, 0, 0] > 0.5


def test_damaged_and_oversized_images_are_named(tmp_path, monkeypatch):
    (write_image_directory(tmp_path) / "red/cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(dn.InputError, match=r"cut\.png"):
        dn.load_data(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    with pytest.raises(dn.InputError, match="more than 400 pixels"):
        dn.load_data(tmp_path)


def test_a_dataframe_is_fitted_on_training_rows_and_matched_by_name():
    frame = pd.DataFrame({"size": X[:, 0] * 1e4, "kind": np.array(["a", "b"])[Y], "label": Y})
    data = dn.load_data(frame)
    assert data.train.x[:, 0].mean().abs() < 1e-6 < data.test.x[:, 0].mean().abs()
    assert (
        data.compute_fingerprint()
        == dn.load_data((frame[["size", "kind"]], frame.label)).compute_fingerprint()
    )
    assert torch.equal(
        data.transform(frame), data.transform(frame.iloc[:, ::-1].rename(columns=str.upper))
    )
    assert data.transform({"size": [0], "kind": ["new"]})[0, 1:].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("dtype", "white"),
    [(np.float32, 1), (np.float32, 255), (np.float32, 65535), (np.int32, 255), (np.int32, 65535)],
)
def test_a_32_bit_tiff_is_scaled_to_its_white_level(tmp_path, dtype, white):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    Image.fromarray((ramp * white).astype(dtype)).save(tmp_path / "a.tif")
    pixels = images.read_images([tmp_path / "a.tif"], (1, 8, 8))
    np.testing.assert_allclose(pixels[0, ..., 0], ramp * 255, atol=1.01)


@pytest.mark.parametrize(
    "values",
    [np.int32([0, 10**6]), np.float32([-1, 1]), np.float32([0, 3]), np.float32([0, np.nan])],
)
def test_a_32_bit_tiff_of_unknown_range_is_refused(tmp_path, values):
    Image.fromarray(np.tile(values, (2, 1))).save(tmp_path / "a.tif")
    with pytest.raises(dn.InputError, match=r"a\.tif.*which is white"):
        images.read_images([tmp_path / "a.tif"], (1, 2, 2))


@pytest.mark.parametrize("size", [0, 10, 500])
def test_a_truncated_mnist_file_is_named(tmp_path, monkeypatch, size):
    monkeypatch.setenv("DEAP_NETS_DATA", str(tmp_path))
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    pictures = np.array([2051, 20, 28, 28], ">u4").tobytes() + bytes(20 * 784)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(pictures)
        labels = np.array([2049, 20], ">u4").tobytes() + bytes([0, 1] * 10)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(labels)
    assert len(dn.load_data("mnist").test.x) == 20
    (raw / "t10k-images-idx3-ubyte").write_bytes(pictures[:size])
    with pytest.raises(dn.InputError, match="t10k-images-idx3-ubyte is truncated"):
        dn.load_data("mnist")
