"""Loading a Hugging Face model, and detecting its preprocessing and pooling."""

import json
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from deap_nets.errors import InputError
from deap_nets.models.hub import HubEncoder, import_transformers

DEFAULT_IMAGE_SIZE = 224
# What transformers and timm call the learned tokens that precede the patches.
_CLASS_TOKENS = ("cls_token", "class_embedding")
_OTHER_TOKENS = ("dist_token", "distillation_token", "reg_token", "register_tokens")


def load_encoder(name: str, size: int | None = None) -> HubEncoder:
    """Load a model by its Hugging Face name or directory, for `size` or its native size."""
    transformers = import_transformers()
    try:
        loaded, report = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"Cannot load the backbone {name!r}: {_get_first_line(error)} Expected cnn, "
            "autoencoder, or the name or directory of an image model without custom code."
        ) from error
    try:
        encoder = _build_encoder(loaded, processor, size)
        _choose_pooling(encoder, any("pooler" in key for key in report["missing_keys"]))
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        remedy = " Remove input_size to use its native size." if size else ""
        raise InputError(
            f"The backbone {name!r} cannot encode an image: {_get_first_line(error)}{remedy}"
        ) from error
    return encoder


def _build_encoder(loaded: Any, processor: Any, size: int | None) -> HubEncoder:
    config = json.loads(loaded.config.to_json_string(use_diff=False))
    if "mask_ratio" in config:  # a masked auto-encoder masks most patches, even in evaluation
        config["mask_ratio"] = 0.0
    if "do_pooling" in config:
        config["do_pooling"] = True
    native_size, colours = _measure_preprocessing(processor, config)
    size, timm = size or native_size, getattr(loaded, "timm_model", None)
    takes_any_size = getattr(timm, "dynamic_img_size", False)
    resized = size != native_size and hasattr(timm, "set_input_size") and not takes_any_size
    if resized:
        loaded.timm_model.set_input_size(img_size=(size, size))
    encoder = HubEncoder(config, size, **colours, resized=resized)
    weights = loaded.state_dict()
    encoder.model.load_state_dict({key: weights[key] for key in encoder.model.state_dict()})
    return encoder.eval()


def _measure_preprocessing(processor: Any, config: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """Return the size, scale and colour order that a processor gives to plain-coloured images.

    Its settings are not sufficient, since each kind of processor adds steps of its own.
    """
    timm = getattr(processor, "data_config", None)
    channels = timm["input_size"][0] if timm else config.get("num_channels", 3)
    side = config.get("image_size")
    side = side if isinstance(side, int) else DEFAULT_IMAGE_SIZE
    mode = "L" if channels == 1 else "RGB"
    images = [Image.new(mode, (side, side), colour) for colour in ("black", "white", "red")]
    pixels = processor(images=images, return_tensors="pt")["pixel_values"]
    _, _, height, width = pixels.shape
    black, white, red = pixels[:, :, height // 2, width // 2].double()
    std = 1 / (white - black)
    is_bgr = bool(((red - black) * std).argmax() == 2)
    return min(height, width), {"mean": (-black * std).tolist(), "std": std.tolist(), "bgr": is_bgr}


def _choose_pooling(encoder: HubEncoder, has_untrained_pooler: bool) -> None:
    """Prefer a class token with the mean patch, then the model's own pooling, then the mean."""
    with torch.no_grad():
        outputs = encoder.outputs(torch.zeros(1, 1, encoder.size, encoder.size))
    hidden, weights = outputs.last_hidden_state, dict(encoder.model.named_parameters())

    def count_tokens(names: tuple[str, ...]) -> int:
        return sum(weights[key].numel() for key in weights if key.endswith(names)) // width

    encoder.leading_tokens = 0
    if isinstance(hidden, Tensor) and hidden.ndim == 3 and not encoder.is_paired_with_text:
        _, tokens, width = hidden.shape
        leading = count_tokens(_CLASS_TOKENS + _OTHER_TOKENS)
        if count_tokens(_CLASS_TOKENS) and leading < tokens:
            encoder.leading_tokens = leading
            return
    if getattr(outputs, "pooler_output", None) is not None and not has_untrained_pooler:
        encoder.pooling = "own"


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
