"""Image models from Hugging Face or a local directory. No code that comes with them is run."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deap_nets.errors import InputError, build_missing_extra_error
from deap_nets.forward.calls import Call, LinearInterceptor
from deap_nets.system.pickles import set_public_module
from deap_nets.system.signatures import get_signature

# Settings by which a configuration can name code, kernels or other files to load.
_UNSAFE_KEYS = (
    *("_", "auto_map", "attn_impl", "experts_impl", "quantization", "use_pretrained"),
    *("checkpoint", "pretrained_cfg_overlay", "transformers_weights"),
)


@set_public_module
class HubEncoder(nn.Module):
    """A pre-trained model with its preprocessing: images from -1 to 1 in, features out.

    The arguments are plain JSON, so that a run directory rebuilds it without a download. The
    directory omits those at their default, so a default must never change.

    Args:
        config: The transformers configuration.
        size: The side in pixels that images are resized to.
        mean: The mean of each channel, for pixels from 0 to 1.
        std: The standard deviation of each channel.
        bgr: Whether the model expects blue as its first channel.
        pooling: "own" uses the model's pooled output. "mean" averages the feature map, or
            concatenates the class token and the mean of the patches.
        leading_tokens: The number of tokens before the patches.
        resized: Whether a timm model of a fixed input size is adapted to `size`.
    """

    def __init__(
        self,
        config: dict[str, Any],
        size: int,
        mean: list[float],
        std: list[float],
        bgr: bool = False,
        pooling: Literal["mean", "own"] = "mean",
        leading_tokens: int = 1,
        resized: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.size, self.mean, self.std = _remove_unsafe_keys(config), size, mean, std
        self.bgr, self.pooling, self.leading_tokens = bgr, pooling, leading_tokens
        self.resized = resized
        transformers = import_transformers()
        if ":" in str(self.config.get("architecture", "")):
            raise InputError("The backbone's configuration names a model outside timm.")
        self.model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(**self.config),
            dtype=torch.float32,
            trust_remote_code=False,
        )
        if resized:
            self.model.timm_model.set_input_size(img_size=(size, size))
        if self.is_paired_with_text:
            self.model.text_model = None
        vision = self.model.vision_model if self.is_paired_with_text else self.model
        self._forward_parameters = set(get_signature(vision.forward).parameters)

    @property
    def is_paired_with_text(self) -> bool:
        """Whether the model has a tower for images and one for text, as CLIP does."""
        return all(hasattr(self.model, tower) for tower in ("vision_model", "text_model"))

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.outputs(images)
        if self.pooling == "own":
            return outputs.pooler_output.flatten(1)
        hidden = outputs.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean(dim=(2, 3))
        patches = hidden[:, self.leading_tokens :].mean(dim=1)
        return torch.cat([hidden[:, 0], patches], dim=1) if self.leading_tokens else patches

    def outputs(self, images: Tensor) -> Any:
        """Return the model's complete output for the images."""
        side = (self.size, self.size)
        shrinks = max(images.shape[2:]) > self.size
        images = images.flip(1) if self.bgr else images
        pixels = F.interpolate((images + 1) / 2, side, mode="bicubic", antialias=shrinks)
        mean, std = pixels.new_tensor([self.mean, self.std])[:, :, None, None]
        # Grey images broadcast to the model's three channels here.
        pixels = ((pixels.clamp(0, 1) - mean) / std).contiguous(memory_format=torch.channels_last)
        arguments: dict[str, Any] = {"pixel_values": pixels}
        if "interpolate_pos_encoding" in self._forward_parameters:
            arguments["interpolate_pos_encoding"] = True
        if self.config.get("model_type") == "vit_mae" and not self.config["mask_ratio"]:
            # It sorts the patches by this noise, which it would otherwise draw.
            patches = (self.size // self.config["patch_size"]) ** 2
            arguments["noise"] = torch.arange(patches).to(pixels).expand(len(pixels), -1)
        run = self.model.get_image_features if self.is_paired_with_text else self.model
        with LinearInterceptor(Call.output):  # for its faster products
            return run(**arguments)

    def extra_repr(self) -> str:
        """The feature cache's key includes this text."""
        shown = ("size", "mean", "std", "bgr", "pooling", "leading_tokens", "resized")
        return ", ".join(f"{name}={getattr(self, name)}" for name in shown)


def import_transformers() -> Any:
    """Return the transformers package, or raise an error that names the extra."""
    try:
        import timm  # noqa: F401 (transformers loads timm's models through it)
        import transformers
    except ImportError as error:
        raise build_missing_extra_error("hub", "A Hugging Face backbone") from error
    return transformers


def _remove_unsafe_keys(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: _remove_unsafe_keys(config[key]) for key in config if not key.startswith(_UNSAFE_KEYS)
    }
