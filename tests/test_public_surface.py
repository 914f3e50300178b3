"""What users may rely on. A line may be added to public_surface.txt; one that goes or changes breaks their programs."""

import dataclasses
import inspect
import typing
from pathlib import Path

import click

import shardwright
from shardwright.cli.main import cli


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({parameter.name}{position}{default})"


def fields(name, kind):
    """These are the JSON's keys too."""
    for inner in typing.get_args(kind):
        yield from fields(name, inner)
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield f"{name}.{field.name}"
            if not name.endswith(f".{field.name}"):  # a result may hold others of its kind
                yield from fields(f"{name}.{field.name}", hints[field.name])


def surface():
    for name in shardwright.__all__:
        value = getattr(shardwright, name)
        yield name
        if inspect.isfunction(value):
            yield from parameters(name, value)
        elif dataclasses.is_dataclass(value):
            yield from fields(name, value)
        else:
            yield from (f"{name}.{member}" for member in vars(value) if not member.startswith("_"))
    for name in cli.list_commands(None):
        for parameter in cli.get_command(None, name).params:
            words = parameter.opts if isinstance(parameter, click.Option) else [parameter.human_readable_name]
            yield from (f"shardwright {name} {word}" for word in words)


def test_the_surface_is_the_pinned_one():
    assert sorted(set(surface())) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()
