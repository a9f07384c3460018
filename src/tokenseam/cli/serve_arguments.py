"""Reads a command line as `vllm serve` does, with its config file, and rewrites it as one of `tokenseam serve`."""

import json
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from typer.core import TyperCommand, TyperOption

from tokenseam.cli.terminal import notify
from tokenseam.cli.vllm_flags import ON_VLLM, SHORT_FLAGS, VLLM_FLAGS
from tokenseam.errors import TokenseamError

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Flag(NamedTuple):
    name: str
    values: list[str]


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not {"-h", "--help"}.isdisjoint(args):
            return super().parse_args(ctx, ["--help"])
        own = {
            name: each
            for each in self.params
            if isinstance(each, TyperOption)
            for name in (*each.opts, *each.secondary_opts)
        }
        return super().parse_args(ctx, _rewritten(args, own))


def _rewritten(arguments: list[str], own: Mapping[str, TyperOption]) -> list[str]:
    models, flags = _split(arguments, own)
    overridden = {flag.name for flag in flags} | ({"--model"} if models else set())
    from_files = [each for flag in flags if flag.name == "--config" for each in _read_config(flag.values[0], own)]
    flags = _with_json_joined([*(flag for flag in from_files if flag.name not in overridden), *flags])
    if not models and all(flag.name != "--model" for flag in flags):
        # In `--api-key KEY MODEL`, what looked like a second value is the model.
        models = [flag.values.pop() for flag in [each for each in flags if len(each.values) > 1][-1:]]

    rewritten: list[str] = []
    unneeded: dict[str, list[str]] = {}
    refused = []
    for name, values in flags:
        if name in own:
            rewritten += [f"{name}={_translated(name, value)}" for value in values] if values else [name]
        elif (rule := VLLM_FLAGS[name]).accepts(values):
            unneeded.setdefault(rule.reason, []).append(name)
        else:
            # The value of a flag that is refused whatever it says may be a secret, such as a token.
            shown = " ".join([name, *values]) if rule.values else name
            refused.append(f"{shown} is not supported: {rule.way_out}")
    if refused:
        raise TokenseamError("; ".join(refused))
    for reason, names in unneeded.items():
        notify(f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} not needed: {reason}")
    return [each for each in rewritten if each != "--max-model-len=auto"] + ["--", *models]


def _split(arguments: list[str], own: Mapping[str, TyperOption]) -> tuple[list[str], list[_Flag]]:
    """The arguments that stand alone, and each flag with its values."""
    alone: list[str] = []
    flags: list[_Flag] = []
    rest = arguments[::-1]
    while rest:
        word = rest.pop()
        if word == "--":
            return alone + rest[::-1], flags
        if not word.startswith("-"):
            alone.append(word)
            continue
        typed, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        name, values = _known_name(typed, own), [value] if equals else []
        takes = _values_taken(name, own)
        if takes and not values:
            if not rest or rest[-1].startswith("--"):
                raise TokenseamError(f"{name} needs a value")
            values.append(rest.pop())
        while takes == "many" and not equals and rest and not rest[-1].startswith("-"):
            values.append(rest.pop())
        flags.append(_Flag(name, values))
    return alone, flags


def _known_name(typed: str, own: Mapping[str, TyperOption]) -> str:
    """A flag's full name, with hyphens. What follows a dot is a key of its JSON value, and stays as it is."""
    name, dot, key = typed.partition(".")
    name = SHORT_FLAGS.get(name, name.replace("_", "-"))
    if name not in own and name not in VLLM_FLAGS:
        hint = "".join(f" (did you mean {each}?)" for each in get_close_matches(name, [*own, *VLLM_FLAGS], 1, 0.85))
        raise TokenseamError(f"serve has no flag {name}{hint}: see --help. For a feature of vLLM's, {ON_VLLM}")
    return name + dot + key


def _values_taken(name: str, own: Mapping[str, TyperOption]) -> str | None:
    if "." in name:
        return "one"
    if name in own:
        return None if own[name].is_flag else "many" if own[name].multiple else "one"
    return VLLM_FLAGS[name].takes


def _with_json_joined(flags: list[_Flag]) -> list[_Flag]:
    """Turn `--flag.key value` into `--flag '{"key": value}'`, with all the keys of one flag together."""
    objects: dict[str, dict[str, Any]] = {}
    for name, values in flags:
        if "." in name:
            flag, *parents, key = name.split(".")
            inner = objects.setdefault(flag, {})
            for parent in parents:
                if not isinstance(inner := inner.setdefault(parent, {}), dict):
                    raise TokenseamError(f"{name} is inside {parent}, which has a value of its own: drop one of them")
            try:
                inner[key] = json.loads(values[0])
            except ValueError:
                inner[key] = values[0]
    joined = [_Flag(name, [json.dumps(value)]) for name, value in objects.items()]
    return [flag for flag in flags if "." not in flag.name] + joined


def _translated(name: str, value: str) -> str:
    if name == "--dtype" and value == "float":
        return "float32"
    if name == "--max-model-len":
        # vLLM reads 8k as 8,000 and 8K as 8,192.
        if size := re.fullmatch(r"(\d+|\d+\.\d+(?=[km]))([kKmM])", value):
            return str(round(float(size[1]) * {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[size[2]]))
        return "auto" if value.lower() in ("auto", "-1") else value
    return value


def _read_config(path: str, own: Mapping[str, TyperOption]) -> list[_Flag]:
    import yaml

    from tokenseam.checkpoint.files import read_text

    try:
        # The nodes keep each value as it was typed, where loading would make 83 of the key 0123.
        root = yaml.compose(read_text(Path(path)), yaml.SafeLoader)
    except yaml.YAMLError as error:
        # The error's own text quotes the file, which may hold a key.
        line = f", line {error.problem_mark.line + 1}," if getattr(error, "problem_mark", None) else ""
        reason = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise TokenseamError(f"{path}{line} is not valid YAML ({reason}): correct it") from None
    if not isinstance(root, yaml.MappingNode):
        raise TokenseamError(f"{path} holds no settings: write a flag on each line, as in `port: 8000`")
    flags: list[_Flag] = []
    lines: dict[str, int] = {}
    for key, node in root.value:
        line_number = key.start_mark.line + 1
        try:
            name = _known_name(f"--{key.value}", own)
            if name in lines:
                raise TokenseamError(f"{key.value} is also set in line {lines[name]}: keep one")
            if name == "--config":
                raise TokenseamError("a config file cannot name another: join them")
            lines[name] = line_number
            flags += _flags_of(name, node, own)
        except TokenseamError as error:
            raise TokenseamError(f"{path}, line {line_number}: {error}") from None
    return flags


def _flags_of(name: str, node: Any, own: Mapping[str, TyperOption]) -> Iterator[_Flag]:
    """The flag that a config file's entry stands for. A switch that is off and has no opposite stands for none."""
    takes = _values_taken(name, own)
    values = [_text_of(each) for each in (node.value if node.id == "sequence" else [node])]
    if node.tag.endswith(":null") or not values or (takes != "many" and len(values) > 1):
        raise TokenseamError(f"{name[2:]} needs one value")
    if takes:
        yield _Flag(name, values)
    elif values[0].lower() not in _SWITCH_WORDS:
        raise TokenseamError(f"{name[2:]} must be true or false")
    elif _SWITCH_WORDS[values[0].lower()]:
        yield _Flag(name, [])
    elif (opposite := f"--no-{name[2:]}") in own or opposite in VLLM_FLAGS:
        yield _Flag(opposite, [])


def _text_of(node: Any) -> str:
    import yaml

    if node.id == "scalar":
        return str(node.value)
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise TokenseamError("the value is not one that JSON can hold: put dates and tags in quotes") from error
