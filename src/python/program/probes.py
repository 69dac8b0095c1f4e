"""Learns from short made-up conversations which forms of a message a template can render."""

import json
import re
from functools import cached_property
from typing import Any

from conversation import Message, is_parts
from frames import InputError
from sandbox import OTHER_TEMPLATE, THINK_TAGS, RenderError, Template

# Each mark stands for one text. They have the 9 characters that Mistral demands of a call's id.
QUESTION, ANSWER, THOUGHT, NAME, ARGUMENT, CALL_ID, BEFORE, AFTER, EARLIER = (
    f"m{number}x7q4zk0" for number in range(9)
)
MARK = re.compile(r"m\dx7q4zk0")
RAW_ANSWER = "is_raw_answer"  # `chat` sets this key: the content is all that the model generated


def example_tools() -> list[dict[str, Any]]:
    properties = {"x": {"type": "string", "description": "A value."}}
    parameters = {"type": "object", "properties": properties, "required": ["x"]}
    function = {"name": "f", "description": "A function.", "parameters": parameters}
    return [{"type": "function", "function": function}]


def say(role: str, content: Any) -> Message:
    message = {"role": role, "content": content}
    return {**message, "name": "f", "tool_call_id": CALL_ID} if role == "tool" else message


def call(arguments: Any = None, name: str = NAME) -> Message:
    function = {"name": name, "arguments": arguments or {"x": ARGUMENT}}
    calls = [{"id": CALL_ID, "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def leading_to(role: str, content: Any) -> list[Message]:
    """The shortest valid conversation that ends with a message of this role."""
    if role == "user":
        return [say(role, content)]
    if role == "tool":
        return [say("user", QUESTION), call({"x": "y"}, "f"), say(role, content)]
    return [say("user", QUESTION), say(role, content)]


class Prober:
    """A template with fixed variables. It converts a message only if the template needs that."""

    def __init__(self, template: Template, variables: dict[str, Any]) -> None:
        self.template = template
        self._variables = variables
        self._reads_parts: dict[str, bool] = {}

    def _try(self, messages: list[Message], prompt: bool = False) -> str:
        """The text, which is empty if the template rejects the conversation."""
        try:
            return self.template.render(messages, self._variables, prompt)
        except RenderError:
            return ""

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        return self._try(self.adapt(messages), prompt)

    def reads_parts(self, role: str) -> bool:
        """Whether the template renders content that is a list of text parts, and not its repr."""
        if role not in self._reads_parts:
            parts = [{"type": "text", "text": BEFORE}]
            if role in ("system", "developer"):
                messages = [say(role, parts), say("user", QUESTION)]
            else:
                messages = leading_to(role, parts)
            text = self._try(
                [*self.adapt(messages[:-1]), messages[-1]] if role == "tool" else messages
            )
            self._reads_parts[role] = BEFORE in text and f"'{BEFORE}'" not in text
        return self._reads_parts[role]

    @cached_property
    def _needs_parts(self) -> bool:
        return BEFORE not in self._try([say("user", BEFORE)]) and self.reads_parts("user")

    def _try_call(self, message: Message) -> str:
        return self._try([say("user", QUESTION), message])

    @cached_property
    def _argument_types(self) -> tuple[type, ...]:
        """Templates differ in whether a call's arguments are an object or a JSON string."""
        as_object = self._try_call(call())
        as_string = self._try_call(call(json.dumps({"x": ARGUMENT})))
        if as_object == as_string:
            return (dict, str)
        return (str,) if ARGUMENT not in as_object and ARGUMENT in as_string else (dict,)

    @cached_property
    def _needs_content(self) -> bool:
        """Whether a call without content makes the template fail, or leave the turn unfinished."""
        message = self._adapt_calls(call())
        whole = self._try_call(message)
        del message["content"]
        text = self._try_call(message)
        return not text or (len(text) < len(whole.rstrip()) and whole.startswith(text))

    @cached_property
    def renders_calls(self) -> bool:
        """Some templates write a call's id in place of its name."""
        text = self.render([say("user", QUESTION), call()])
        return NAME in text or (CALL_ID in text and ARGUMENT in text)

    @cached_property
    def _drops_developer(self) -> bool:
        return BEFORE not in self._try([say("developer", BEFORE), say("user", QUESTION)])

    def _adapt_function(self, function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        if isinstance(arguments, self._argument_types):
            return function
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments.strip() or "{}")
            except ValueError as error:
                raise InputError(
                    f"the arguments of a tool call are not JSON ({error}); write them as an object"
                ) from None
        elif dict not in self._argument_types:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {**function, "arguments": arguments}

    def _adapt_calls(self, message: Message) -> Message:
        calls = [
            {**each, "function": self._adapt_function(each["function"])}
            if "function" in each
            else self._adapt_function(each)
            for each in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}

    def _adapt_content(self, message: Message) -> Message:
        content = message.get("content")
        if content is None and ("tool_calls" not in message or self._needs_content):
            if "tool_calls" in message and not self.renders_calls:
                raise InputError(
                    "the chat template does not render tool_calls; write the call in the message's "
                    f"content, or {OTHER_TEMPLATE}"
                )
            content = ""
        if isinstance(content, str) and self._needs_parts:
            content = [{"type": "text", "text": content}]
        elif is_parts(content) and not self._needs_parts and not self.reads_parts(message["role"]):
            content, thinking = (
                "".join(part[kind] for part in message["content"] if part["type"] == kind)
                for kind in ("text", "thinking")
            )
            if thinking:
                message = {"thinking": thinking, "reasoning_content": thinking, **message}
        return message if content is None else {**message, "content": content}

    @cached_property
    def _answer_markup(self) -> str:
        """What the template writes between the generation prompt and an earlier answer."""
        question = [say("user", QUESTION)]
        prompt = self.render(question, prompt=True)
        text = self.render([*question, say("assistant", ANSWER), say("user", AFTER)])
        if not prompt or not text.startswith(prompt) or ANSWER not in text:
            return ""
        return text[len(prompt) : text.index(ANSWER)].strip()

    def _without_markup(self, answer: str) -> str:
        """A model generates its reasoning, and the markup that the template would then repeat."""
        first_tag = re.match(r"<[^<>]+>", self._answer_markup)
        if not first_tag:
            return answer
        markup = self._answer_markup.removeprefix(THINK_TAGS[0]).strip()
        if markup and markup in answer:
            return answer.rpartition(markup)[2].lstrip("\n")
        was_cut_off = answer.lstrip().startswith(first_tag[0])
        return "" if was_cut_off else answer

    def adapt(self, messages: list[Message]) -> list[Message]:
        adapted = []
        for message in messages:
            if message.get(RAW_ANSWER) and isinstance(message.get("content"), str):
                message = say(message["role"], self._without_markup(message["content"]))
            if message["role"] == "developer" and self._drops_developer:
                message = {**message, "role": "system"}
            if "tool_calls" in message:
                message = self._adapt_calls(message)
            if type(message.get("content")) is not str or self._needs_parts:
                message = self._adapt_content(message)
            adapted.append(message)
        return adapted
