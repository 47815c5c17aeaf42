"""Running a chat template as transformers' `apply_chat_template` does, without the time that importing it takes."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import jinja2.ext
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from rankwise.core import files
from rankwise.core.console import log
from rankwise.data.chat import Unusable
from rankwise.data.conversation import Message
from rankwise.data.tokenizer import SPECIAL_TOKENS, Tokenizer, load_tokenizer
from rankwise.errors import UserError, first_line, ignore

PLAIN = "plain"
# It needs no token but the EOS, so it suits any base model.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
MAX_TEMPLATE_BYTES = 2**20
SEARCH_METHODS = ("startswith", "endswith", "split", "rsplit", "partition", "rpartition", "replace", "find", "count")
DICT_ATTRIBUTES = frozenset(dir(dict))
HARMLESS_ATTRIBUTES: dict[type, set[str]] = {
    LoopContext: {"first", "last", "index", "index0"},
    str: {"strip", "lstrip", "rstrip", *SEARCH_METHODS},
    dict: {"get", "items"},
}


class ChatTemplate:
    """The chat template of a tokenizer. `now` is the time for a template that writes the date."""

    def __init__(self, tokenizer: Tokenizer, now: datetime) -> None:
        sources = _named_sources(tokenizer)
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        environment.filters["tojson"] = _to_json
        try:
            trees = {name: environment.parse(source) for name, source in sources.items()}
            self.names = {name for tree in trees.values() for name in _find_names(tree)}
            self.keywords = {keyword for tree in trees.values() for keyword in _find_keywords(tree)}
            self._compiled = {name: environment.from_string(tree) for name, tree in trees.items()}
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise UserError(
                f"The chat template is not valid Jinja, in its line {getattr(error, 'lineno', 1)}: "
                f"{first_line(error).rstrip('.')}. Fix it, or give another --chat-template."
            ) from None

        for template in self._compiled.values():
            template.globals = {}  # they are among the constants, and Jinja would go through them for every chat
        self._constants: dict[str, Any] = {**environment.globals, "tools": None, "documents": None}
        self._constants |= {"dict": _make_dict, "namespace": _make_namespace}  # a class would have more to offer
        self._constants |= {"raise_exception": _raise_exception, "strftime_now": now.strftime}
        self._constants |= {name: tokenizer.settings[name] for name in SPECIAL_TOKENS if name in tokenizer.settings}
        if tokenizer.eos is not None:
            self._constants["eos_token"] = tokenizer.backend.id_to_token(tokenizer.eos)

    def render(self, messages: list[Message], variables: dict[str, Any], *, prompt: bool = False) -> str:
        """Write a chat. With `prompt`, add the generation prompt, which asks the assistant to answer."""
        template = self._compiled["default"]
        if "tools" in variables:
            template = self._compiled.get("tool_use", template)
        values = {**self._constants, **variables, "messages": messages, "add_generation_prompt": prompt}
        try:
            # This is `template.render` without its copies of the values, which take longer than a short template.
            return "".join(template.root_render_func(template.new_context(values, shared=True)))
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            reason = first_line(error).rstrip(".")
            raise Unusable(
                f"is refused by the chat template ({reason:.200}). Change the chat, or give another --chat-template"
            ) from None


def read_chat_template(name: str) -> Any:
    """Return the template that --chat-template names: a Jinja file, a JSON file, a tokenizer or "plain"."""
    path = files.user_path(name)
    if path.is_file():
        return _read_template_file(name)
    if name == PLAIN:
        return PLAIN_TEMPLATE
    if not path.is_dir() and ("/" not in name or path.suffix in (".jinja", ".j2", ".json", ".txt") or "{" in name):
        raise UserError(f"--chat-template {name!r:.200} is not a file. Give a Jinja file, a chat model, or {PLAIN}.")
    template = load_tokenizer(name).settings.get("chat_template")
    if not template:
        raise UserError(f"--chat-template {name} has no chat template. Give a Jinja file, a chat model, or {PLAIN}.")
    return template


def _read_template_file(name: str) -> Any:
    path = files.user_path(name)
    if path.suffix.lower() == ".json":
        template = files.read_json(path).get("chat_template")
    elif path.stat().st_size > MAX_TEMPLATE_BYTES:
        raise UserError(f"--chat-template {name} is over {MAX_TEMPLATE_BYTES:,} bytes, the limit. Give a Jinja file.")
    else:
        try:
            template = path.read_text("utf-8-sig")
        except UnicodeError:
            raise UserError(f"--chat-template {name} is not UTF-8 text. Save it as UTF-8.") from None
    if not template:
        raise UserError(f"--chat-template {name} holds no chat template. Give a Jinja file, a chat model, or {PLAIN}.")
    if isinstance(template, str):
        _warn_of_blank_ends(name, template)
    return template


def _warn_of_blank_ends(name: str, source: str) -> None:
    """Warn of blank lines that an editor may have left around a template. Jinja drops only some of them."""
    written = _list_literal_texts(source)
    for end, stripped in (("begins", source.lstrip()), ("ends", source.rstrip())):
        if written != _list_literal_texts(stripped):
            log.warning(
                f"--chat-template {name} {end} with blank lines or spaces, which become tokens in every chat, "
                "as they do in transformers. Remove them, unless the model expects them."
            )


def _list_literal_texts(source: str) -> list[str]:
    """Return the texts outside a template's tags, as Jinja writes them."""
    with ignore(jinja2.TemplateSyntaxError):  # it is reported when the template is compiled
        tokens = _Sandbox(trim_blocks=True, lstrip_blocks=True).lex(source)
        return [text for _, kind, text in tokens if kind == "data" and text]
    return []


def _named_sources(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the default template. Some tokenizers have a list of templates, with another one for chats with tools."""
    stored = tokenizer.settings.get("chat_template")
    sources = {}
    for entry in stored if isinstance(stored, list) else [{"name": "default", "template": stored}]:
        match entry:
            case {"name": "default" | "tool_use" as name, "template": str(source)}:
                sources[name] = source
    if "default" not in sources:
        raise UserError(
            f"The tokenizer {tokenizer.name} has no chat template, which is needed for chats. Use the tokenizer of a "
            f"chat model, or tokenize with --chat-template {PLAIN} or --chat-template FILE."
        )
    return sources


def _find_names(tree: nodes.Template) -> Iterator[str]:
    """Yield every variable, attribute and string of a template. It cannot read a field whose name is not among them."""
    for node in tree.find_all((nodes.Name, nodes.Getattr, nodes.Const)):
        match node:
            case nodes.Name(name=name) | nodes.Getattr(attr=name) | nodes.Const(value=str(name)):
                yield name


def _find_keywords(tree: nodes.Template) -> Iterator[str]:
    """Yield the strings that a template may look for in a message, such as </think> or /no_think."""
    operands: list[nodes.Expr] = []
    for comparison in tree.find_all(nodes.Compare):
        operands += [comparison.expr, *(operand.expr for operand in comparison.ops)]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in SEARCH_METHODS:
            operands += call.args[:1]
    for operand in operands:
        if isinstance(operand, nodes.Const) and isinstance(operand.value, str):
            keyword = operand.value.strip()
            if len(keyword) > 1 and not keyword.isidentifier():  # not the name of a role or a field
                yield keyword


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template is code from a stranger, so it may only read the chat."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up the usual, harmless attributes at once. Jinja's checks would take most of a template's time."""
        kind = type(obj)
        if kind is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _Namespace(Namespace):
    """It refuses names such as __html__, with which a template could make Python call something for it."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe")
        super().__setitem__(name, value)


def _make_dict(*pairs: Any, **values: Any) -> dict[Any, Any]:
    return dict(*pairs, **values)


def _make_namespace(*pairs: Any, **values: Any) -> Namespace:
    namespace = _Namespace()
    for name, value in dict(*pairs, **values).items():
        namespace[name] = value
    return namespace


class _Generation(jinja2.ext.Extension):
    """Accepts transformers' {% generation %} tag. The masks do not depend on it, because most templates lack it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Write JSON as templates expect it. Jinja's own filter would escape it for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)
