"""Jinja's sandbox with the options, filters and globals that chat templates are written for, and with limits."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, Undefined, nodes
from jinja2.exceptions import SecurityError, UndefinedError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, is_internal_attribute
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tokenseam.errors import TokenseamError, first_line
from tokenseam.text.chat import limits
from tokenseam.text.chat.limits import Budget, GrowingList, LimitError

MAX_SOURCE = 200_000

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(["first", "last", "index", "index0"])

_budget: ContextVar[Budget] = ContextVar("budget")


class RenderError(TokenseamError):
    """The template's code failed on a chat."""


class _RefusalError(Exception):
    """The template's own `raise_exception`."""


def compile_template(source: str) -> Template:
    if len(source) > MAX_SOURCE:
        raise TokenseamError(f"is longer than {MAX_SOURCE:,} characters: give another with --chat-template")
    # Jinja evaluates constant expressions while it compiles.
    reset = _budget.set(Budget(None, limits.MAX_SECONDS))
    try:
        tree = _Metering().visit(_ENVIRONMENT.parse(source))
        template = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))
        # Each rendering copies the globals, which takes far longer from Jinja's ChainMap.
        template.globals = dict(template.globals)
        return template
    except Exception as error:
        line = f"line {error.lineno}: " if isinstance(error, TemplateSyntaxError) else ""
        raise TokenseamError(
            f"is not valid Jinja ({line}{first_line(error)}): correct it, or give another with --chat-template"
        ) from error
    finally:
        _budget.reset(reset)


def parse_template(source: str) -> nodes.Template:
    """The syntax tree of a template that compiles."""
    return _ENVIRONMENT.parse(source)


def render_template(template: Template, variables: Mapping[str, Any], now: datetime, seconds: float) -> str:
    """Render within the limits. As in `compile_template`, the caller puts the template's name before an error."""

    def strftime_now(format: str) -> str:
        _budget.get().check_result_size("strftime", [format], {})
        return now.strftime(format)

    reset = _budget.set(Budget(variables, seconds))
    try:
        return template.render({"strftime_now": strftime_now, **variables})
    except _RefusalError as error:
        raise TokenseamError(f"refuses this chat: {first_line(error)[:300]}") from error
    except LimitError as error:
        raise LimitError(f"was stopped, as {error}: give another with --chat-template") from error
    except SecurityError as error:
        raise TokenseamError(f"is unsafe ({first_line(error)}): give another with --chat-template") from error
    except Exception as error:
        raise RenderError(f"{_failure(error)}, or give another with --chat-template") from error
    finally:
        _budget.reset(reset)


def _failure(error: Exception) -> str:
    """What went wrong and what to do, in the chat's terms where Jinja's message allows it."""
    message = first_line(error)[:300]
    if isinstance(error, UndefinedError):
        if field := re.fullmatch(r"'dict object' has no attribute ('.*')", message):
            return f"needs the field {field[1]}, which a message, tool call or tool of this chat lacks: add it"
        if variable := re.fullmatch(r"('.*') is undefined", message):
            return f"needs the variable {variable[1]}: set it among the template's kwargs"
    return f"fails on this chat ({message}): change the chat"


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Metering(NodeTransformer):
    """Rewrites loops, `~` and literal containers to count against the budget, as the sandbox has no hook for them."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_each", node.iter)
        elif isinstance(node, nodes.Concat):
            return _through("_concat", nodes.List(node.nodes, lineno=node.lineno))
        elif isinstance(node, nodes.List):
            return _through("_own_list", node)
        elif isinstance(node, nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return _through("_sized", node)
        return node


def _through(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _sized(value: Any) -> Any:
    _budget.get().size(value)
    return value


def _listed(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(list(each) if isinstance(each, Iterator) else each for each in values)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        args = _listed(args) if name in ("join", "tojson") else args
        _budget.get().check_result_size(name, args[skipped:], kwargs)
        result = function(*args, **kwargs)
        return _budget.get().gather(result) if isinstance(result, GeneratorType) else _sized(result)

    return metered


class _Namespace(Namespace):
    def __repr__(self) -> str:
        # Print no contents. A namespace changes in place, so the budget cannot know how large they are.
        return "<Namespace>"


class _OwnList(GrowingList):
    """A list that the template made itself, and so may change. The chat's own lists stay as they are."""

    def append(self, item: Any, /) -> None:
        _budget.get().keep(item, self)
        super().append(item)


class _Dict:
    """Stands in for `dict`, whose unbound methods such as `dict.update` would let a template change its input."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def concat(self, pieces: Any) -> str:
        return _budget.get().join(pieces)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        # This is most of what templates compute.
        if operator == "+" and type(left) is type(right) is str:
            _budget.get().allow(len(left) + len(right))
            return left + right
        _budget.get().check_result_size(operator, [left, right], {})
        return _sized(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The sandbox wraps `str.format`, so look at the method behind it.
        method = getattr(function, "__wrapped__", function)
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            args = _listed(args)
            options = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
            _budget.get().check_result_size(method.__name__, [subject, *args], options)
        return _sized(super().call(context, function, *args, **kwargs))

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja reaches a message's field only after a failed look for an attribute, which is slow.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (isinstance(obj, _OwnList) and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        if attribute.startswith("_") or is_internal_attribute(obj, attribute):
            raise SecurityError(f"it reaches for Python's internals through {attribute!r}")
        return super().unsafe_undefined(obj, attribute)


def _raise_exception(message: object) -> NoReturn:
    raise _RefusalError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Plain JSON. Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _environment() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
    filters: dict[str, Any] = sandbox.filters | {"tojson": _tojson}
    sandbox.filters = {name: _metered(name, function) for name, function in filters.items()} | {
        "_each": lambda items: _budget.get().each(items),
        "_concat": lambda values: _budget.get().join(map(str, values)),
        "_sized": _sized,
        "_own_list": lambda items: _OwnList(_sized(items)),
    }
    sandbox.globals |= {"raise_exception": _raise_exception, "namespace": _Namespace, "dict": _Dict()}
    del sandbox.globals["lipsum"]
    return sandbox


_ENVIRONMENT = _environment()
