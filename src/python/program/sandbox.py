"""Compiles and renders a chat template as transformers does, in a hardened jinja2 sandbox."""

import json
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import islice
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from frames import InputError, quote
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace

OTHER_TEMPLATE = "name another with data.chat_template or --chat-template"
DICT_ATTRIBUTES = frozenset(dir(dict))
LOOP_ATTRIBUTES = frozenset(["first", "last", "index", "index0", "previtem", "nextitem", "length"])
TEXT_METHODS = frozenset(
    ["startswith", "endswith", "split", "rsplit", "partition", "rpartition", "find", "rfind"]
) | {"replace", "strip", "lstrip", "rstrip", "removeprefix", "removesuffix"}
MUTATING_METHODS = frozenset(["pop", "clear", "intersection_update"])
THINK_TAGS = ("<think>", "</think>")


class RenderError(InputError):
    """The template raised an exception for this conversation."""


class GenerationTag(Extension):
    """Renders the body of {% generation %} in a scope of its own, and ignores the mark."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class PublicNamespace(Namespace):
    """A namespace on which a template cannot plant special methods, such as __html__."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private attribute {name!r}")
        super().__setitem__(name, value)


class DictFactory:
    """Stands in for the class dict, whose unbound methods would modify their argument."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(
    x: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class Sandbox(ImmutableSandboxedEnvironment):
    """Closes the holes of jinja2 before 3.1.6, and skips the checks for plainly safe accesses."""

    def __init__(self, date: datetime) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
        )
        del self.filters["random"], self.globals["lipsum"]
        self.filters.update(tojson=to_json, attr=self._attr_filter)
        self.globals.update(
            raise_exception=raise_exception,
            strftime_now=lambda format: date.strftime(format),
            dict=DictFactory(),
            namespace=PublicNamespace,
        )

    def _attr_filter(self, obj: Any, name: str) -> Any:
        if not hasattr(obj, name):
            return self.undefined(obj=obj, name=name)
        return self.getattr(obj, name)

    def _guard_format(self, value: Any) -> Any:
        """Replaces a string's format method, whose fields can name any attribute."""
        name = value.__name__ if callable(value) and hasattr(type(value), "__self__") else None
        if name not in ("format", "format_map") or not isinstance(value.__self__, str):
            return value
        text, formatter = value.__self__, SandboxedFormatter(self)
        if name == "format_map":
            return lambda mapping: formatter.vformat(text, (), mapping)
        return lambda *args, **kwargs: formatter.vformat(text, args, kwargs)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if attr in MUTATING_METHODS and isinstance(obj, list | set | dict):
            return False
        return super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict:
            if attribute not in DICT_ATTRIBUTES:
                if attribute in obj:
                    return obj[attribute]
                return self.undefined(obj=obj, name=attribute)
            if attribute == "get" or attribute == "items":
                return getattr(obj, attribute)
        elif kind is PublicNamespace:
            if attribute[:1] != "_":
                try:
                    return getattr(obj, attribute)
                except AttributeError:
                    return self.undefined(obj=obj, name=attribute)
        elif (kind is LoopContext and attribute in LOOP_ATTRIBUTES) or (
            kind is str and attribute in TEXT_METHODS
        ):
            return getattr(obj, attribute)
        return self._guard_format(super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        try:
            return obj[argument]
        except (TypeError, LookupError):
            return self._guard_format(super().getitem(obj, argument))

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is BuiltinMethodType and (
            obj.__name__ in TEXT_METHODS or obj.__name__ == "get"
        ):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)


def searched_strings(tree: nodes.Template) -> set[str]:
    """The markers, such as </think>, that a template may search a message's text for."""
    operands: list[nodes.Node] = [
        test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")
    ]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in TEXT_METHODS:
            operands += call.args[:1]
    operands += [
        use.args[0] for use in tree.find_all(nodes.Filter) if use.name == "replace" and use.args
    ]
    names = {operand.name for operand in operands if isinstance(operand, nodes.Name)}
    for assignment in tree.find_all(nodes.Assign):
        if isinstance(assignment.target, nodes.Name) and assignment.target.name in names:
            operands.append(assignment.node)
    constants = {str(each.value).strip() for each in operands if isinstance(each, nodes.Const)}
    return {text for text in constants if len(text) > 2 and not text.isidentifier()} | {*THINK_TAGS}


class Template:
    """A compiled template. Its owner sets `max_output`, in characters, for each record."""

    def __init__(self, sandbox: Sandbox, source: str, tokens: dict[str, Any]) -> None:
        try:
            tree = sandbox.parse(source)
            self.markers = searched_strings(tree)
            self._compiled = sandbox.from_string(tree)
        except Exception as error:
            line = (
                f" at its line {error.lineno}"
                if isinstance(error, jinja2.TemplateSyntaxError)
                else ""
            )
            cause = quote(getattr(error, "message", error)) or type(error).__name__
            raise InputError(
                f"the chat template does not compile{line} ({cause}); {OTHER_TEMPLATE}"
            ) from None
        self._globals = {**sandbox.globals, "tools": None, "documents": None, **tokens}
        self.max_output = 0

    def _join(self, pieces: Iterator[str]) -> str:
        text = ""
        while batch := list(islice(pieces, 1024)):
            if len(text) + sum(map(len, batch)) > self.max_output:
                raise InputError(
                    f"the chat template writes more than {self.max_output:,} characters for this "
                    f"conversation; {OTHER_TEMPLATE}"
                )
            text += "".join(batch)
        return text

    def render(self, messages: list[Any], variables: dict[str, Any], prompt: bool = False) -> str:
        """`prompt` is transformers' add_generation_prompt."""
        names = {**self._globals, **variables, "messages": messages}
        names["add_generation_prompt"] = prompt
        generate: Callable[[Context], Iterator[str]] = self._compiled.root_render_func
        try:
            return self._join(generate(self._compiled.new_context(names, shared=True)))
        except InputError:
            raise
        except MemoryError:
            raise InputError(
                f"the chat template needs too much memory for this conversation; {OTHER_TEMPLATE}"
            ) from None
        except SecurityError as error:
            raise InputError(
                f"the chat template breaks its sandbox's rules ({quote(error)}); {OTHER_TEMPLATE}"
            ) from None
        except Exception as error:
            raise RenderError(
                f"the chat template rejects this conversation ({quote(error)}); change the "
                f"conversation, or {OTHER_TEMPLATE}"
            ) from None
