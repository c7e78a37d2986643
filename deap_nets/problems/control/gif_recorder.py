"""Recording of an episode as a GIF, without a display."""

import io
import os
import sys
from math import ceil
from pathlib import Path
from typing import Any, Self

from PIL import Image

from deap_nets.errors import InputError
from deap_nets.problems.control.backend import to_numpy
from deap_nets.system.files import write_atomically

MAX_FRAME_RATE, MAX_FRAME_COUNT, MAX_SIDE_PIXELS = 25, 500, 480
MUJOCO_ADVICE = (
    " Without a display, MuJoCo needs the system's EGL (Debian: libegl1), or OSMesa with "
    "MUJOCO_GL=osmesa."
)


def prepare_rendering(path: Path) -> None:
    """Check the path of a GIF. Call this before creating the instance that renders it."""
    if path.suffix.lower() != ".gif":
        raise InputError(f"gif must be a path that ends in .gif, got {path}.")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        # Otherwise MuJoCo and pygame try to open a window.
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


class GifRecorder:
    """Wraps an environment, and writes its first episode to `path` when the block exits.

    Of a vector environment, it records the first row.
    """

    def __init__(self, env: Any, path: Path) -> None:
        self.env, self.path, self.step_count, self.is_done = env, path.expanduser(), 0, False
        self.frames: list[Image.Image] = []
        steps_per_second = self.metadata.get("render_fps") or MAX_FRAME_RATE
        self.stride = ceil(steps_per_second / MAX_FRAME_RATE)
        self.frame_milliseconds = 1000 * self.stride / steps_per_second

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, **keywords: Any) -> Any:
        result = self.env.reset(**keywords)
        if not self.frames:  # a later call resets only finished rows
            self._capture_frame()
        return result

    def step(self, action: Any) -> Any:
        _, _, terminated, truncated, _ = result = self.env.step(action)
        if not self.is_done:
            self.step_count += 1
            self.is_done = any(to_numpy(flags).flat[0] for flags in (terminated, truncated))
            if self.step_count % self.stride == 0 or self.is_done:
                self._capture_frame()
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        if exception_info[0] is None:
            (first, *rest), content = self.frames, io.BytesIO()
            timing = {"duration": self.frame_milliseconds, "loop": 0}
            first.save(content, "GIF", save_all=True, append_images=rest, **timing)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, content.getvalue())

    def _capture_frame(self) -> None:
        try:
            image = self.env.render()
            is_batch = isinstance(image, list | tuple) or image.ndim == 4
            frame = Image.fromarray(to_numpy(image[0] if is_batch else image))
        except Exception as error:  # graphics libraries raise many types
            raise InputError(
                f"Cannot render the environment ({type(error).__name__}: {error}). With "
                'render_mode="rgb_array", render() must return a uint8 image.'
                + (MUJOCO_ADVICE if hasattr(self.unwrapped, "mujoco_renderer") else "")
            ) from error
        frame.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
        self.frames.append(frame.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE))
        if len(self.frames) > MAX_FRAME_COUNT:  # a long episode is played back faster
            self.frames, self.stride = self.frames[::2], 2 * self.stride
