"""The options as flags: those that all algorithms share, and each algorithm's own."""

from typing import Annotated, Any, Literal, TypedDict, Union, get_args, get_origin

from cyclopts import Group, Parameter
from docstring_parser import parse_from_object

from deap_nets import options
from deap_nets.algorithms import ALGORITHMS
from deap_nets.data.options import DataOptions

# Each flag's type and its help.
Flags = dict[str, tuple[Any, str]]
_GROUPS = {
    name: Group(name, sort_key=index)
    for index, name in enumerate(("Run", "Data", "Model", "Algorithm", "Genome", "Hardware"))
}


def build_flag_group(group: str, *classes: type) -> Any:
    """Return the annotation of a parameter that stands for all options of these classes."""
    flags: Flags = {}
    for kind in classes:
        texts = {
            field.arg_name: field.description or "" for field in parse_from_object(kind).params
        }
        flags |= {name: (hint, texts[name]) for name, hint in kind.__annotations__.items()}
    if "algorithm" in flags:
        flags["algorithm"] = Literal[tuple(ALGORITHMS)], flags["algorithm"][1]
    if options.OperatorOptions in classes:
        flags = _add_algorithm_flags(flags)
    types = {
        name: Annotated[_get_command_line_type(hint), Parameter(help=text)]
        for name, (hint, text) in flags.items()
    }
    group_parameter = Parameter(
        name="*", group=_GROUPS[group], consume_multiple=True, show_default=False
    )
    return Annotated[TypedDict(group, types, total=False), group_parameter]  # type: ignore[operator]


def _add_algorithm_flags(shared: Flags) -> Flags:
    """Add the algorithms' fields. The help says which algorithms take each, and what it means."""
    hints = {name: hint for name, (hint, _) in shared.items()}
    descriptions: dict[str, dict[str, list[str]]] = {
        name: {text: []} for name, (_, text) in shared.items()
    }
    for algorithm, kind in ALGORITHMS.items():
        for name, annotated in kind.get_option_types().items():
            is_annotated = get_origin(annotated) is Annotated
            hints.setdefault(name, get_args(annotated)[0] if is_annotated else annotated)
            texts = descriptions.setdefault(name, {})
            if text := _find_help_text(annotated):
                texts.setdefault(text, []).append(algorithm)

    def format_help(text: str, algorithms: list[str]) -> str:
        is_special = 0 < len(algorithms) < len(ALGORITHMS) - 1
        return f"{', '.join(algorithms)}: {text}" if is_special else text

    return {
        name: (hints[name], " ".join(map(format_help, texts, texts.values(), strict=True)))
        for name, texts in descriptions.items()
    }


def _find_help_text(hint: Any) -> str:
    """Return the first text in an `Annotated` type, which may be a member of a union."""
    texts = (
        [note for note in hint.__metadata__ if isinstance(note, str)]
        if get_origin(hint) is Annotated
        else map(_find_help_text, get_args(hint))
    )
    return next(filter(None, texts), "")


def _get_command_line_type(hint: Any) -> Any:
    """Return a flag's type: the first member of a union with a function, a list or a dict."""
    forms = get_args(hint) if isinstance(hint, type(int | str)) or get_origin(hint) is Union else ()
    is_mixed = any(word in str(form) for form in forms for word in ("Callable", "list", "dict"))
    return forms[0] if is_mixed else hint


DataFlags = build_flag_group("Data", DataOptions)
ModelFlags = build_flag_group("Model", options.ModelOptions)
AlgorithmFlags = build_flag_group("Algorithm", options.OperatorOptions)
GenomeFlags = build_flag_group("Genome", options.GenomeOptions)
HardwareFlags = build_flag_group("Hardware", options.DeviceOptions, options.WorkerOptions)
