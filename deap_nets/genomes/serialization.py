"""Python values as named arrays, since a checkpoint contains no pickle.

A key is a path: the value's name, its type, and the same again for each item of a container. For
example, `{"pair": (1, np.zeros(2))}` has the key "pair/tuple/1/array".
"""

import json
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from deap_nets.errors import InputError
from deap_nets.genomes.candidates import ScoredPopulation
from deap_nets.genomes.individual import Array, Individual, read_genes

Arrays = dict[str, Array]
# The name under which each type of container is stored. A mapping is stored as a list of pairs.
_SEQUENCE_TYPES: dict[str, Callable[..., Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPING_TYPES: dict[type, str] = {dict: "pairs", OrderedDict: "ordered", Counter: "counter"}


def pack(values: Mapping[Any, Any], optional: Collection[str] = ()) -> Arrays:
    """Return named values as arrays.

    Args:
        values: Numbers, text, arrays, tensors, individuals, and containers of those.
        optional: The names of values that are skipped if they cannot be stored.

    Raises:
        InputError: Any other value cannot be stored.
    """
    arrays: Arrays = {}
    for name, value in values.items():
        try:
            arrays |= add_prefix(name, _pack_value(value))
        except (TypeError, InputError) as error:
            if name not in optional:
                raise InputError(
                    f"A checkpoint cannot hold the attribute {name!r}, a {type(value).__name__}. "
                    "Start its name with _, and save it as arrays in state() and restore()."
                ) from error
    return arrays


def unpack(arrays: Arrays) -> dict[str, Any]:
    """Invert `pack`."""
    groups: dict[str, Arrays] = {}
    for key, array in arrays.items():
        name, _, rest = key.partition("/")
        groups.setdefault(name, {})[rest] = array
    return {name: _unpack_value(group) for name, group in groups.items()}


def add_prefix(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    """Return the arrays with "prefix/" before each key."""
    return {f"{prefix}/{key}": array for key, array in arrays.items()}


def strip_prefix(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    """Return the arrays whose keys start with "prefix/", without that part of the key."""
    start = f"{prefix}/"
    return {
        key.removeprefix(start): array for key, array in arrays.items() if key.startswith(start)
    }


def encode_json(value: Any) -> Array:
    """Return a value's JSON text as an array of bytes."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _pack_value(value: Any) -> Arrays:
    value_type = type(value)
    if isinstance(value, Individual):
        return add_prefix("one", _pack_value([value]))
    if isinstance(value, np.ndarray | np.generic):
        return {"array" if isinstance(value, np.ndarray) else "number": np.asarray(value)}
    if hasattr(value, "requires_grad"):  # a tensor; this module does not import torch
        return {"tensor": value.numpy(force=True)}
    if value_type is ScoredPopulation:
        return _pack_value(list(value))
    if value_type is list and value and all(isinstance(each, Individual) for each in value):
        genomes = list(map(read_genes, value))
        parts = {
            "genes": genomes[0][None] if len(genomes) == 1 else np.stack(genomes),  # avoids a copy
            "weights": list(map(float, value[0].fitness.weights)),
            "scores": [list(map(float, each.fitness.wvalues)) for each in value],
            "attributes": list(map(vars, value)) if any(map(vars, value)) else None,
        }
        return add_prefix("individuals", pack(parts))
    if _survives_json(value):
        return {"json": encode_json(value)}
    if value_type in _SEQUENCE_TYPES.values():
        items: dict[Any, Any] = {**dict(enumerate(value)), "length": len(value)}
        return add_prefix(value_type.__name__, pack(items))
    if value_type in _MAPPING_TYPES:
        return add_prefix(_MAPPING_TYPES[value_type], _pack_value(list(map(list, value.items()))))
    if value_type is deque:
        return add_prefix("deque", _pack_value([list(value), value.maxlen]))
    raise TypeError(f"cannot store a {value_type.__name__}")


def _unpack_value(arrays: Arrays) -> Any:
    type_name = next(iter(arrays)).partition("/")[0]
    content = strip_prefix(type_name, arrays)
    match type_name:
        case "array":
            return arrays["array"]
        case "number":
            return arrays["number"].reshape(-1)[0]
        case "tensor":
            import torch

            return torch.tensor(arrays["tensor"])
        case "json":
            return json.loads(arrays["json"].tobytes())
        case "one":
            return _unpack_value(content)[0]
        case "individuals":
            return _unpack_individuals(**unpack(content))
        case "deque":
            return deque(*_unpack_value(content))
        case "dict":  # format 2 stored a dict with text keys by those keys
            return unpack(content)
    if type_name in _SEQUENCE_TYPES:
        items = unpack(content)
        return _SEQUENCE_TYPES[type_name](items[str(index)] for index in range(items["length"]))
    mapping_type = {name: each for each, name in _MAPPING_TYPES.items()}[type_name]
    return mapping_type(dict(_unpack_value(content)))


def _unpack_individuals(
    genes: Array, weights: Any, scores: Any, attributes: Any
) -> list[Individual]:
    individuals = [Individual(row, tuple(weights)) for row in genes]
    for index, individual in enumerate(individuals):
        individual.fitness.wvalues = tuple(scores[index])
        vars(individual).update(attributes[index] if attributes else {})
    return individuals


def _survives_json(value: Any) -> bool:
    """Tell whether JSON returns the value unchanged. It alters tuples and keys other than text."""
    if type(value) is dict:
        return all(type(key) is str and _survives_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_survives_json, value))
    return value is None or type(value) in (bool, int, float, str)
