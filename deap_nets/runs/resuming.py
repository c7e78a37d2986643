"""From a run directory back to the parts of a run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from deap import base
from torch import nn

from deap_nets.config import Config
from deap_nets.genomes.serialization import strip_prefix
from deap_nets.runs.checkpoint import Checkpoint
from deap_nets.runs.directory import CHECKPOINT, CONFIG, FORMAT, RunDirectory
from deap_nets.runs.run import Run
from deap_nets.runs.setups.base import GivenModel, SavedParts, Setup
from deap_nets.runs.setups.choice import get_saved_setup_class
from deap_nets.runs.storage import load_model_parts
from deap_nets.runs.toolboxes import get_toolbox_setup


class SavedRun(NamedTuple):
    """What was read from a run directory."""

    setup: Setup
    # None for an `Optimizer` whose first generation is incomplete.
    checkpoint: Checkpoint | None
    # The model in model.safetensors, which may be better than any logged champion.
    # None if it is the checkpoint's best model.
    returned_model: GivenModel | None


def load_saved_run(
    directory: RunDirectory,
    description: Mapping[str, Any],
    config: Config,
    *,
    data: Any,
    model: nn.Module | None,
    backbone: nn.Module | None = None,
    toolbox: base.Toolbox | None = None,
    trust: bool,
    progress: bool = False,
) -> SavedRun:
    """Rebuild the problem that `description`, the run's config.json, describes."""
    setup_class, setup = get_saved_setup_class(description), toolbox and get_toolbox_setup(toolbox)
    if setup:
        model, data = setup.problem.codec.module, setup.data
        model = setup.problem.to_model(setup.problem.layout.read(model).numpy())
    data = setup_class.reload_data(data, description, trust)
    backbone, head = load_model_parts(directory, description, model, backbone, trust)
    has_checkpoint = directory.has(CHECKPOINT) or description.get("simulator") != "Optimizer"
    checkpoint = Checkpoint.read(directory, description) if has_checkpoint else None
    codec_state = strip_prefix("codec", checkpoint.arrays) if checkpoint else {}
    parts = SavedParts(description, backbone, head, codec_state)
    setup = setup or setup_class.restore(parts, data, config, progress)
    problem = setup.problem
    network = head.get_submodule(problem.network_path)
    if checkpoint and problem.layout.holds_genes(network, checkpoint.arrays.get("best_genes")):
        return SavedRun(setup, checkpoint, None)
    weights = problem.layout.read(network).numpy()
    buffers = {name: head.get_buffer(name).numpy().copy() for name in problem.buffers}
    return SavedRun(setup, checkpoint, GivenModel(weights, buffers))


def restore_run(run: Run, saved: SavedRun, has_user_code: bool) -> None:
    """Restore a run. If its function or environment has changed, measure its scores again."""
    if saved.checkpoint is None:
        return
    run.restore(saved.checkpoint)
    if not run.problem.can_evaluate:
        return
    problem, algorithm, state = run.problem, run.algorithm, run.problem.state()
    with run.enter_generation(run.generation):
        run.set_incumbent(saved.returned_model, saved.checkpoint.best_generation)
        may_have_changed = has_user_code or not problem.is_stationary
        has_changed = may_have_changed and run.selector.update_if_changed()
        if has_changed:
            algorithm.refresh_fitness()
    problem.restore(state)  # an unbroken run would not have counted those evaluations
    problem.load_recorded_calls(has_changed)


def update_description(run: Run, description: Mapping[str, Any]) -> None:
    """Write the new budget and the data's new path to config.json."""
    if run.directory:
        result, source = (
            run.create_result(is_read_only=True),
            run.setup.data.source or description["data"]["source"],
        )
        changes = {"format": FORMAT, "settings": result.settings, "link": result.link}
        changes["data"] = description["data"] | {"source": source}
        run.directory.write_json(CONFIG, {**description, **changes})
