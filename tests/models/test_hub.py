"""Tiny random models of each kind give the features of their own processor and forward pass."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import deap_nets as dn
from deap_nets.models.extraction import extract_features
from deap_nets.models.hub_loading import load_encoder
from deap_nets.runs import architecture

hf, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")

SIDE = 32
SQUARE = {"height": SIDE, "width": SIDE}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VISION = {**TEXT, "image_size": SIDE, "patch_size": 8}
TOWERS = {"text_config": {**TEXT, "vocab_size": 8}, "vision_config": VISION}
CROPPED = {"size": {"shortest_edge": SIDE}, "crop_size": SQUARE}
VIT = {"img_size": SIDE, "patch_size": 8, "embed_dim": 12, "depth": 1}
PIXELS = np.random.default_rng(0).integers(0, 256, (2, SIDE, SIDE, 3), np.uint8)
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 127.5 - 1


def pool_tokens(hidden, leading=1):
    return torch.cat([hidden[:, 0], hidden[:, leading:].mean(1)], 1)


def get_pooled_output(model, x):
    return model(x).pooler_output.flatten(1)


def pool_unmasked_tokens(model, x):
    model.config.mask_ratio = 0.0
    return pool_tokens(model(x).last_hidden_state)


def get_image_features(model, x):
    return model.get_image_features(x).pooler_output


def pool_after_two_tokens(model, x):
    return pool_tokens(model(x).last_hidden_state, 2)


def average_tokens(model, x):
    return model(x).last_hidden_state.mean(1)


# The model's configuration, its processor and its features.
TRANSFORMERS = {
    "vit_mae": (VISION, "ViT", {"size": SQUARE}, pool_unmasked_tokens),
    "deit": (VISION, "DeiT", {"size": SQUARE, "crop_size": SQUARE}, pool_after_two_tokens),
    "ijepa": (VISION, "ViT", {"size": SQUARE}, average_tokens),
    "clip": ({**TOWERS, "projection_dim": 6}, "CLIP", CROPPED, get_image_features),
    "siglip": (TOWERS, "Siglip", {"size": SQUARE}, get_image_features),
    "swin": (
        {"image_size": SIDE, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4},
        *("ViT", {"size": SQUARE}, get_pooled_output),
    ),
    "mobilevit": (
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3},
        *("MobileViT", CROPPED, get_pooled_output),
    ),
    "efficientnet": (
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        *("EfficientNet", {"size": SQUARE}, get_pooled_output),
    ),
}
TIMM = {
    "swin_tiny_patch4_window7_224": {
        **{"img_size": SIDE, "embed_dim": 8, "window_size": 4},
        **{"depths": [1, 1], "num_heads": [1, 1]},
    },
    "mambaout_femto": {"depths": [1] * 4, "dims": [8] * 4},
    "convnext_atto": {"depths": [1] * 4, "dims": [8] * 4},
}


def preprocess_pixels(directory):
    processor = hf.AutoImageProcessor.from_pretrained(directory)
    return processor(list(map(Image.fromarray, PIXELS)), return_tensors="pt")["pixel_values"]


def save_timm(directory, name, arguments):
    model = timm.create_model(name, num_classes=0, **arguments).eval()
    model.pretrained_cfg |= {"input_size": (3, SIDE, SIDE), "crop_pct": 1.0}
    timm.models._hub.save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    return model


def assert_features(encoder, expected, images=IMAGES):
    """The encoder that a run directory rebuilds must give the same features."""
    rebuilt = architecture.rebuild_module(architecture.describe_module(encoder)).eval()
    rebuilt.load_state_dict(encoder.state_dict())
    tolerance = 1e-3 * float((expected[0] - expected[1]).detach().abs().max())
    torch.testing.assert_close(encoder(images), expected, atol=tolerance, rtol=1e-5)
    assert torch.equal(rebuilt(images), encoder(images))


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_a_transformers_model(kind, tmp_path):
    config, processor, settings, features = TRANSFORMERS[kind]
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **config)).eval()
    if kind == "efficientnet":  # its own start lets no signal through
        for layer in model.modules():
            getattr(layer, "reset_parameters", list)()
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
    model.save_pretrained(tmp_path)
    getattr(hf, f"{processor}ImageProcessor")(**settings).save_pretrained(tmp_path)
    assert_features(load_encoder(str(tmp_path)), features(model, preprocess_pixels(tmp_path)))


@pytest.mark.parametrize("name", TIMM)
def test_a_timm_model_pools_in_its_own_way(name, tmp_path):
    model = save_timm(tmp_path, name, TIMM[name])
    assert_features(load_encoder(str(tmp_path)), model(preprocess_pixels(tmp_path)))


def test_a_timm_vit_at_another_size(tmp_path):
    model = save_timm(tmp_path, "vit_tiny_patch16_224", VIT | {"reg_tokens": 2})
    model.set_input_size((16, 16))
    expected = pool_tokens(model.forward_features(preprocess_pixels(tmp_path)[..., :16, :16]), 3)
    assert_features(load_encoder(str(tmp_path), 16), expected, IMAGES[..., :16, :16])
    with pytest.raises(dn.InputError, match="Remove input_size"):
        load_encoder(str(tmp_path), 4)


def test_a_format_1_backbone_keeps_its_features_and_its_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEAP_NETS_DATA", str(tmp_path / "cache"))
    model = save_timm(tmp_path, "convnext_atto", TIMM["convnext_atto"])
    new = load_encoder(str(tmp_path))
    saved = json.loads(json.dumps({k: getattr(new, k) for k in ("config", "size", "mean", "std")}))
    old = architecture.rebuild_module({"layer": "HubEncoder", "arguments": saved}).eval()
    old.load_state_dict(new.state_dict())
    assert_features(old, model.forward_features(preprocess_pixels(tmp_path)).mean((2, 3)))
    for encoder in (old, new):
        features = extract_features(encoder, IMAGES, device=torch.device("cpu"))[0]
        torch.testing.assert_close(features, encoder(IMAGES))
    assert len(list((tmp_path / "cache/features").iterdir())) == 2
