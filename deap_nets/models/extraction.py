"""Features, computed once in shards and cached under a key of the weights and the data."""

import time
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor, nn

from deap_nets.data.dataset import compute_digest
from deap_nets.forward.probing import outputs_match
from deap_nets.forward.tiling import run_module
from deap_nets.system.files import get_cache_directory, write_atomically
from deap_nets.system.memory import require_memory
from deap_nets.system.progress import create_progress_bar

SHARD_ROWS = 512
SAMPLE_ROW_COUNT = 4


def extract_features(
    backbone: nn.Module, x: Tensor, *, device: torch.device, progress: bool = False
) -> tuple[Tensor, float]:
    """Return the backbone's outputs and the seconds spent on them, cached shards included."""
    directory = (
        get_cache_directory()
        / "features"
        / compute_digest([x, *backbone.state_dict().values()], backbone)
    )
    directory.mkdir(parents=True, exist_ok=True)
    backbone.eval().to(device)
    sample_outputs = run_module(backbone, x[:SAMPLE_ROW_COUNT].to(device))
    require_memory(
        len(x) * sample_outputs[0].numel() * 4, "Holding the features", "Use fewer rows."
    )
    features, seconds = (
        sample_outputs.new_empty(len(x), *sample_outputs.shape[1:], device="cpu"),
        0.0,
    )
    bar = create_progress_bar("features", progress, total=len(x), unit="row")
    with FileLock(directory / ".lock"), bar:
        _discard_if_stale(directory, sample_outputs)
        for start in range(0, len(x), SHARD_ROWS):
            rows, path = slice(start, start + SHARD_ROWS), directory / f"{start}.safetensors"
            if not path.exists():
                started = time.perf_counter()
                outputs = run_module(backbone, x[rows].to(device)).cpu()
                shard = {"outputs": outputs, "seconds": torch.tensor(time.perf_counter() - started)}
                write_atomically(path, safetensors.torch.save(shard))
            shard = _read_shard(path)
            features[rows] = shard["outputs"]
            seconds += float(shard["seconds"])
            bar.update(len(shard["outputs"]))
    backbone.cpu()
    return features, seconds


def _read_shard(path: Path) -> dict[str, Tensor]:
    """Read without `load_file`, which memory-maps: Windows cannot delete a mapped file."""
    return safetensors.torch.load(path.read_bytes())


def _discard_if_stale(directory: Path, sample_outputs: Tensor) -> None:
    """Delete the shards if the outputs have changed, as after an edit of `forward`."""
    first = directory / "0.safetensors"
    if first.exists():
        cached = _read_shard(first)["outputs"][: len(sample_outputs)]
        if outputs_match(cached.to(sample_outputs.device), sample_outputs):
            return
    for shard in directory.glob("*.safetensors"):
        shard.unlink()
