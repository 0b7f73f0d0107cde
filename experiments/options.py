"""Every option of the experiments, declared once. Each experiment sets its own defaults."""

import argparse
import dataclasses
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from experiments.output import Json

MODELS = ("mlp", "cnn")
SMALL_BATCH_SIZES = (2, 4, 8, 16, 32, 64, 128)


@dataclasses.dataclass(frozen=True)
class Depends:
    """A default that depends on the value of an earlier option."""

    option: str
    cases: Mapping[str, Any]
    otherwise: Any

    def __str__(self) -> str:
        cases = [f"{_show(value)} with --{self.option} {key}" for key, value in self.cases.items()]
        return f"{', '.join(cases)}, otherwise {_show(self.otherwise)}"


def number(kind: type, low: float, high: float) -> Callable[[str], Any]:
    """An argparse type for an int or a float from `low` to `high`."""

    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        expected = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {expected} from {low} to {high}, got {text!r}")

    return parse


def _one(kind: Callable[[str], Any], metavar: str, help: str) -> Json:
    return {"type": kind, "metavar": metavar, "help": help}


def _several(kind: Callable[[str], Any], metavar: str, help: str) -> Json:
    return _one(kind, metavar, help) | {"nargs": "+"}


OPTIONS = {
    "data": _one(
        str,
        "SOURCE",
        "digits (5,000 from MNIST, bundled), mnist or fashion-mnist (downloaded once), "
        "a folder of IDX files, or a Keras-style .npz",
    ),
    "seeds": _one(number(int, 1, 100), "N", "repeat with seeds 0 to N-1"),
    "steps": _one(number(int, 1, 1_000_000), "N", "training steps in each run"),
    "rates": _several(number(float, 1e-12, 1e12), "RATE", "learning rates to try"),
    "model": {"choices": MODELS, "help": "the paper's sigmoid MLP, or a small ReLU CNN"},
    "target": _one(number(float, 1, 100), "PERCENT", "accuracy to reach, in percent"),
    "weight_scale": _one(number(float, 1e-6, 100), "STD", "standard deviation of initial weights"),
    "depths": _several(number(int, 2, 200), "N", "numbers of hidden layers"),
    "shares": _several(number(float, 0.001, 1), "SHARE", "shares of training images to corrupt"),
    "factors": _several(number(float, 1.1, 1e6), "FACTOR", "what to multiply those images by"),
    "sizes": _several(int, "N", "examples normalised together: powers of two from 2 to 128")
    | {"choices": SMALL_BATCH_SIZES},
}


def add(parser: argparse.ArgumentParser, defaults: Mapping[str, Any]) -> None:
    """Adds the named options. The defaults go in the help; `resolve` applies them."""
    for name, default in defaults.items():
        shown = _show(default) if isinstance(default, tuple) else default
        described: Json = {"help": f"{OPTIONS[name]['help']} (default: {shown})"}
        parser.add_argument(_flag(name), **OPTIONS[name] | described)


def resolve(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Json:
    """The settings of one experiment. Lists come out sorted, without repeats."""
    settings: Json = {}
    for name, default in defaults.items():
        value = default if given.get(name) is None else given[name]
        if isinstance(value, Depends):
            value = value.cases.get(settings[value.option], value.otherwise)
        settings[name] = sorted(set(value)) if isinstance(value, list | tuple) else value
    return settings


def flags(settings: Mapping[str, Any]) -> str:
    """The options that give these settings."""
    return " ".join(f"{_flag(name)} {_show(value)}" for name, value in settings.items())


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _show(value: Any) -> str:
    return shlex.join(map(str, value if isinstance(value, list | tuple) else [value]))
