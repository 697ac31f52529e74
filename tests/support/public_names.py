"""All that a script, a plugin or a config file may name, as lines of text.

A line states one fact, so that adding an optional parameter or a choice takes none away.
"""

import argparse
import inspect
from unittest import mock

import tpuexp
from tpuexp import testing
from tpuexp.catalog.lookup import INPUT, OUTPUT, entries
from tpuexp.cli.main import COMMANDS, main
from tpuexp.config.hparams import HParams
from tpuexp.config.keys import leaf_hints, literals_of
from tpuexp.config.search import Search
from tpuexp.config.sources import built_in_folder


def public_names():
    return sorted({*_python(), *_commands(), *_keys()})


def _python():
    for module in (tpuexp, testing):
        for name in module.__all__:
            yield from _object(f"python {module.__name__}.{name}", getattr(module, name))


def _object(name, value):
    yield name
    if inspect.isfunction(value):
        yield from _parameters(name, value)
    elif inspect.isclass(value) and _is_ours(value):
        if inspect.isfunction(value.__init__):
            yield from _parameters(name, value.__init__)
        for owner in filter(_is_ours, value.__mro__):
            for member in {*vars(owner), *inspect.get_annotations(owner)}:
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    method = getattr(value, member, None)
                    if inspect.isfunction(method) or inspect.ismethod(method):
                        yield from _parameters(f"{name}.{member}", method)


def _is_ours(value):
    return value.__module__.startswith("tpuexp.")


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({parameter.kind.description})"
            continue
        line = f"{name}({parameter.name})"
        yield line
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{line} at {position}"
        if parameter.default is not parameter.empty:
            yield f"{line} optional"


class _Parsing(BaseException):
    """Carries a command's parser out, before the command does anything."""


def _parser_of(command):
    def stop(parser, *arguments):
        raise _Parsing(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_intermixed_args", stop):
        try:
            main(command.split())
        except _Parsing as parsing:
            return parsing.args[0]
    return None


def _commands():
    for command in ("", *COMMANDS, "submit vertex", "submit tony"):
        name, parser = f"tpuexp {command}".strip(), _parser_of(command)
        if parser is None or parser.prog != name:  # an unknown command is taken for an override
            continue
        yield f"command {name}"
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar or action.dest]:
                yield f"command {name} {flag}"
                yield from (f"command {name} {flag} {choice}" for choice in action.choices or ())


def _keys():
    schemas = [("hparams", HParams, "hparams."), ("search", Search, "search.")]
    for kind in ("problem", "model", "trainer", "probe", INPUT, OUTPUT):
        built_in = {name: entry for name, entry in entries(kind).items() if _is_ours(entry)}
        schemas += [(f"{kind}={name}", entry, "") for name, entry in built_in.items()]
    for owner, schema, prefix in schemas:
        yield f"entry {owner}"
        for key, hint in leaf_hints(schema, prefix).items():
            line = f"key {key}" if prefix else f"key {owner} {key}"
            yield line
            yield from (f"{line}={choice}" for choice in literals_of(hint))
    for file in built_in_folder().glob("*/*.yaml"):
        yield f"entry {file.parent.name}={file.stem}"
