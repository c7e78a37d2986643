"""The schema of a run directory's config.json. Keys that are not listed here are allowed."""

import json
from functools import cache
from typing import Any, Literal, NotRequired, TypedDict

from pydantic import TypeAdapter, ValidationError

from deap_nets.data.targets import Target
from deap_nets.data.transforms import Transform
from deap_nets.errors import InputError
from deap_nets.problems.supervised.outputs import Link
from deap_nets.runs.stored_settings import validate_stored_settings


class Origin(TypedDict):
    model: str
    data: str


class Settings(TypedDict):
    algorithm: str
    seed: int


class Source(TypedDict):
    source: str


class Data(TypedDict):
    source: Source | None
    fingerprint: str


class Layer(TypedDict):
    layer: str
    parts: NotRequired[dict[str, Layer]]
    arguments: NotRequired[dict[str, Any]]


class Model(TypedDict):
    evolved: list[str]
    frozen: list[str]
    head: Layer | None
    backbone: NotRequired[Layer | None]


class Policy(TypedDict):
    observations: dict[str, Any]
    actions: dict[str, Any]
    moves_channels: bool


class RunDescription(TypedDict):
    origin: Origin
    settings: Settings
    data: Data
    stage_one: dict[str, float]
    target: Target
    transform: Transform
    model: Model
    simulator: NotRequired[Literal["BlackBox", "Environment", "Optimizer", "TextGeneration"]]
    policy: NotRequired[Policy]
    link: NotRequired[Link]
    task: NotRequired[str]
    notes: NotRequired[list[str]]


def find_schema_error(config: dict[str, Any]) -> str | None:
    """Return which key of a config is missing or wrong, if one is."""
    try:
        _get_adapter().validate_json(json.dumps(config), strict=True)
        validate_stored_settings(config["settings"], config.get("simulator") != "Optimizer")
    except ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}."
    except InputError as error:
        return f"settings: {error}"
    return None


@cache
def _get_adapter() -> TypeAdapter[RunDescription]:
    return TypeAdapter(RunDescription)
