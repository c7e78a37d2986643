import json

import numpy as np
import pytest
import torch
from support import assert_same_run, weights, write_image_directory
from torch import nn

import deap_nets as dn
from deap_nets.models import augmentation, convolutional, extraction, pretraining

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEAP_NETS_DATA", str(tmp_path / "cache"))


@pytest.fixture
def photos(tmp_path):
    return write_image_directory(tmp_path / "photos", per_class=12)


def raise_on_call(monkeypatch, owner, name, number):
    calls, original = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(1)
        if len(calls) == number:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_the_papers_network_has_its_size():
    model = convolutional.build_classifier((3, 32, 32), 10)
    assert (len(weights(model)), model[2].in_features) == (381_962, 1024)


def test_the_papers_augmentation_has_its_rates():
    image = torch.zeros(3, 2, 2)
    image[0, 0, 0] = 1
    changed = augmentation.apply_paper_augmentation(
        image.expand(4000, 3, 2, 2), torch.Generator().manual_seed(0)
    )
    np.testing.assert_allclose(
        (changed[:, 0] > 0).float().mean(0), np.full((2, 2), 0.25), atol=0.03
    )
    assert (changed[:, 1].sum((1, 2)) > 0).float().mean() == pytest.approx(0.3, abs=0.03)


def test_shifts_move_each_image_on_its_own():
    image = torch.zeros(1, 21, 21)
    image[0, 10, 10] = 1
    moved = augmentation.apply_shift_augmentation(
        image.expand(500, 1, 21, 21), torch.Generator().manual_seed(0)
    )
    assert {tuple(index) for index in moved.nonzero()[:, 2:].tolist()} == {
        (r, c) for r in range(8, 13) for c in range(8, 13)
    }


def test_images_are_not_mirrored_if_that_changes_their_class():
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(200) % 2
    diagonals = torch.stack([torch.eye(8), torch.eye(8).flip(1)])[y, None]
    data = dn.load_data((diagonals + torch.randn(200, 1, 8, 8, generator=generator) / 2, y))
    options = {"backbone": "cnn", "pretrain_epochs": 4, "generations": 10}
    default = dn.evolve("linear", data, **options).metrics
    mirrored = dn.evolve("linear", data, augmentation="shift", **options).metrics
    assert default["test_accuracy"] > 0.95
    assert default["test_loss"] < mirrored["test_loss"]


def test_a_backbone_is_pretrained_on_several_labels():
    x = torch.randn(30, 1, 8, 8)
    data = dn.load_data((x, (x[:, 0, 0, :3] > 0).long()))
    result = dn.evolve("linear", data, backbone="cnn", pretrain_epochs=1, generations=1)
    assert result.predict(x).shape == (30, 3)


def test_pretraining_continues_from_its_last_epoch(tmp_path, monkeypatch):
    x, y = torch.randn(20, 1, 8, 8), torch.arange(20) % 2

    def train():
        torch.manual_seed(0)
        model = convolutional.build_classifier((1, 8, 8), 2)
        pretraining.pretrain(model, x, y, epochs=3, augmentation="paper", device=CPU)
        return model.state_dict()

    whole = train()
    monkeypatch.setenv("DEAP_NETS_DATA", str(tmp_path / "other"))
    calls = raise_on_call(monkeypatch, pretraining, "_train_epoch", 3)
    with pytest.raises(KeyboardInterrupt):
        train()
    torch.testing.assert_close(train(), whole, atol=0, rtol=0)
    assert len(calls) == 4


def test_extraction_continues_and_is_never_stale(monkeypatch):
    class Scaled(nn.Linear):
        factor = 1

        def forward(self, x):
            return super().forward(x) * self.factor

    backbone, x = Scaled(3, 2), torch.randn(1200, 3)
    calls = raise_on_call(monkeypatch, extraction, "run_module", 3)
    with pytest.raises(KeyboardInterrupt):
        extraction.extract_features(backbone, x, device=CPU)
    extraction.extract_features(backbone, x, device=CPU)
    assert len(calls) == 3 + 3  # the check of a few rows, and the two shards that were missing
    for change in (
        lambda: x[-1].add_(1),
        lambda: backbone.bias.data.add_(1),
        lambda: setattr(Scaled, "factor", 2),
    ):
        change()
        torch.testing.assert_close(
            extraction.extract_features(backbone, x, device=CPU)[0], backbone(x)
        )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("linear", {"preset": "paper-memetic", "population": 4}),
        ("mlp", {"backbone": "autoencoder", "algorithm": "adam"}),
        (
            "linear",
            {
                "backbone": "cnn",
                "last_block": True,
                "algorithm": "memetic",
                "population": 2,
                "lr": 1e-4,
            },
        ),
    ],
)
def test_the_saved_model_goes_from_image_to_label(model, options, photos, tmp_path):
    data, options = (
        dn.load_data(photos, image_size=24),
        {**options, "pretrain_epochs": 2, "generations": 4},
    )
    dn.evolve(
        model, data, out=tmp_path / "run", callback=lambda state: state.generation == 2, **options
    )
    result = dn.resume(tmp_path / "run")
    assert_same_run(result, dn.evolve(model, data, **options))
    x, y = data.test
    whole = dn.load_run(tmp_path / "run").model
    assert (whole(x).argmax(1) == y).float().mean() == pytest.approx(
        result.metrics["test_accuracy"]
    )
    assert set(result.predict(photos)) <= {"red", "blue"}
    assert ("head.0.0.weight" in result.evolved) == ("last_block" in options)


def test_any_module_is_a_backbone_and_stays_as_it_is(blobs):
    backbone = nn.Sequential(nn.Linear(5, 20), nn.Tanh())
    result = dn.evolve(nn.Linear(20, 3), blobs, backbone=backbone, generations=50)
    assert torch.equal(weights(result.model.backbone), weights(backbone))
    assert (result.predict(blobs.train.x) == blobs.train.y.numpy()).mean() > 0.8


def test_a_local_transformer_with_its_own_normalisation(photos, tmp_path, cli):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    vit = transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes)).eval()
    vit.save_pretrained("vit")
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "image_mean": [0.1, 0.2, 0.3],
        "image_std": [0.5] * 3,
        "size": 16,
    }
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(processor))
    assert (
        cli(
            "train",
            "--data",
            photos,
            "--backbone",
            "vit",
            "--generations",
            30,
            "--out",
            "run",
            "--no-figures",
        )[0]
        == 0
    )
    (tmp_path / "vit").rename("gone")
    result, x = dn.resume("run", generations=40), torch.rand(2, 3, 16, 16)
    expected = vit((x - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 0.5).last_hidden_state[:, 0]
    torch.testing.assert_close(
        result.model.backbone(2 * x - 1)[:, :16], expected, atol=1e-4, rtol=0
    )
    assert (result.transform.shape, list(result.predict(photos / "red"))) == (
        (3, 16, 16),
        ["red"] * 12,
    )


def test_a_backbones_own_code_is_not_run(photos, tmp_path):
    pytest.importorskip("transformers")
    (directory := tmp_path / "custom").mkdir()
    auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (directory / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(dn.InputError, match="without custom code"):
        dn.evolve("linear", dn.load_data(photos), backbone=directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.hub
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "timm/resnet18.a1_in1k"])
def test_a_real_hub_model(name, photos, tmp_path):
    dn.evolve(
        "linear",
        dn.load_data(photos),
        backbone=name,
        input_size=56,
        generations=50,
        out=tmp_path / "run",
    )
    assert list(dn.load_run(tmp_path / "run").predict(photos)) == ["blue"] * 12 + ["red"] * 12
