"""The Python child process renders chats as transformers does, and finds the assistant's turns."""

import datetime
import json
import re
import signal
import struct

import pytest
from chat_cases import (
    CONVERSATION,
    TEMPLATES,
    TOOLS,
    call,
    changed,
    expected_ids,
    expected_spans,
    record_for,
    reply,
    say,
    sequences_of,
    source_of,
    text_of,
    tokenizer_of,
    tokens_of,
    with_parts,
    with_string_arguments,
)
from child_program import Child, ChildError
from downloads import download
from support import RELEASE
from sweeps import sweep

HI = [say("user", "Hi"), say("assistant", "Yes")]


class Chat(Child):
    def __init__(self, source, tokenizer=None, prelude="", **job):
        bos, eos, special, others = tokens_of(source)
        tokens = {"bos_token": bos, "eos_token": eos}
        if tokenizer:
            added = tokenizer.added_tokens_decoder.values()
            special = [token.content for token in added if token.special]
            others = [token.content for token in added if not token.special]
            tokens = tokenizer.special_tokens_map
        defaults = {"templates": {"default": source}, "date": str(datetime.date.today())}
        defaults |= {"tokens": tokens, "special": special, "added": special + others}
        defaults |= {"job": "chat", "stop": [tokens["eos_token"]]}
        self.special = special
        super().__init__(defaults | job, prelude=prelude)

    def __enter__(self):
        assert self.receive() == ("K", b"")
        return self

    def render(self, record, names=None, kind="C"):
        """The text, the spans and the plain spellings, with offsets in characters."""
        names = names or {key: key for key in record}
        self.send(kind, f"{json.dumps(names)}\n{json.dumps(record)}".encode())
        kind, payload = self.receive()
        assert kind == "T"
        spans, pairs = struct.unpack_from("<II", payload)
        numbers = struct.unpack_from(f"<{3 * spans + 2 * pairs}I", payload, 12)
        data = payload[12 + 4 * len(numbers) :]

        def place(at):
            return len(data[: numbers[at]].decode()), len(data[: numbers[at + 1]].decode())

        return (
            data.decode(),
            [(*place(at), bool(numbers[at + 2])) for at in range(0, 3 * spans, 3)],
            [place(at) for at in range(3 * spans, len(numbers), 2)],
        )

    def targets(self, messages, **more):
        text, spans, _ = self.render({"messages": messages, **more})
        return [text[begin:end] + "<EOS>" * add_end for begin, end, add_end in spans]


def check_against_transformers(chat, tokenizer, folder):
    """Checks the child's text and spans, and the ids and targets that the command makes of them."""
    record = record_for(tokenizer)
    text, spans, plain = chat.render(record)
    assert text == text_of(tokenizer, record)
    assert spans == expected_spans(tokenizer, record)
    assert plain == []
    (got,) = sequences_of([record], f"data.tokenizer={folder}", program=RELEASE)
    assert (got["ids"], got["trained"]) == expected_ids(tokenizer, record, spans)
    return record, text, spans


def check_against_generation_tags(tokenizer, record, text, spans):
    """The tags disagree on headers and newlines, but not on the messages' words or an end token."""
    options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
    encoding = text_of(tokenizer, record, **options)
    words = "briefly|Grüß|Servus|wet in|Kloten|Drizzle|So it rains|umbrella"
    if text_of(tokenizer, record, add_generation_prompt=True).rstrip().endswith("</think>"):
        # Thinking is off by default, and then some tags leave out the reasoning that a turn has.
        words = words.replace("So it rains|", "")
    for at in [match.start() for match in re.finditer(words, text)] + [spans[0][1] - 1]:
        theirs = encoding["assistant_masks"][encoding.char_to_token(at)]
        assert any(begin <= at < end for begin, end, _ in spans) == theirs, text[at:]


def check_that_quotations_move_nothing(chat, record, text):
    """Each user and tool now quotes the whole conversation, with the template's markers."""

    def quoting(message):
        if message["role"] not in ("user", "tool"):
            return message
        quoted = {**message, "content": f"QUOTE {text} UNQUOTE"}
        return with_parts(quoted) if isinstance(message["content"], list) else quoted

    quoted = {**record, "messages": changed(record["messages"], quoting)}
    assert chat.targets(**quoted) == chat.targets(**record)
    text, _, plain = chat.render(quoted)
    special = re.compile("|".join(map(re.escape, chat.special)))
    assert plain == [
        match.span()
        for quotation in re.finditer("QUOTE .*? UNQUOTE", text, re.DOTALL)
        for match in special.finditer(text, *quotation.span())
    ]


def check_prompts(chat, tokenizer, record):
    """The record is answered for its last user turn, in which a special token then stays text."""
    messages = record["messages"]
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    asked = {**record, "messages": messages[: last + 1]}
    want = text_of(tokenizer, asked, add_generation_prompt=True)
    assert chat.render(record, kind="P") == (want, [], [])
    quoted = {**record, "messages": [*messages[:last], say("user", f"QUOTE {chat.special[0]}")]}
    text, _, plain = chat.render(quoted, kind="P")
    begin = text.index("QUOTE ") + len("QUOTE ")
    assert plain == [(begin, begin + len(chat.special[0]))]


@sweep(
    "name",
    TEMPLATES,
    quick=["qwen3", "gptoss", "glm4moe", "deepseekv3", "llama3_1", "qwen3_6_training"],
)
def test_the_templates_of_trl(name):
    source = source_of(name)
    tokenizer = tokenizer_of(source)
    tokenizer.save_pretrained("words")
    with Chat(source) as chat:
        record, text, spans = check_against_transformers(chat, tokenizer, "words")
        if re.search(r"\{%-?\s*generation\s*-?%\}", source):
            check_against_generation_tags(tokenizer, record, text, spans)
        check_that_quotations_move_nothing(chat, record, text)
        check_prompts(chat, tokenizer, record)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_real_models(name):
    from transformers import AutoTokenizer

    folder = download(name, "*.json", "*.txt")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with Chat(tokenizer.chat_template, tokenizer) as chat:
        record, text, spans = check_against_transformers(chat, tokenizer, folder)
        assert len(spans) == 2  # both templates drop the tool call
        assert record == {"messages": CONVERSATION, "tools": TOOLS}
        check_that_quotations_move_nothing(chat, record, text)
        record = {"messages": HI, "documents": [{"title": "A", "text": "B <|end_of_text|>"}]}
        assert chat.render(record)[0] == text_of(tokenizer, record)


AWKWARD = [
    "Same",
    "Same",
    "",
    " padded \n",
    "\n",
    "<think>\nHm.\n</think>\n\nSo.",
    "a</think>b",
    "~@00001@~ ~0@)",
]
FAMILIES = ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "deepseekv3", "llama3_1", "gemma3"]
FAMILIES += ["gemma4_v10", "lfm2_2_5", "mistral_nemo", "olmo3_think", "phi3", "smollm3"]


@sweep("name", FAMILIES, quick=["qwen3"])
def test_awkward_answers_and_questions(name):
    tokenizer = tokenizer_of(source_of(name))
    with Chat(source_of(name)) as chat:
        for turn in range(len(AWKWARD)):
            answers = AWKWARD[turn:] + AWKWARD[:turn]
            questions = answers if turn % 2 else AWKWARD
            messages = []
            for question, answer in zip(questions, answers, strict=True):
                messages += [say("user", question), say("assistant", answer)]
            record = {"messages": messages}
            text, spans, _ = chat.render(record)
            assert text == text_of(tokenizer, record)
            assert spans == expected_spans(tokenizer, record)


@sweep("name", ["qwen3", "glm4moe", "smollm3"], quick=[])
def test_a_result_does_not_depend_on_earlier_records(name):
    records = [
        {
            "messages": [say("user", question), say("assistant", answer)],
            "chat_template_kwargs": more,
        }
        for question in [*AWKWARD, "/nothink", "<|user|><|im_end|>"]
        for answer in AWKWARD
        for more in ({}, {"enable_thinking": False})
    ]
    with Chat(source_of(name)) as forward, Chat(source_of(name)) as backward:
        results = [backward.render(record) for record in reversed(records)]
        assert [forward.render(record) for record in records] == results[::-1]


@pytest.fixture(scope="module")
def qwen():
    with Chat(source_of("qwen2_5")) as chat:
        yield chat


SYSTEM = say("system", "Be kind.")
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]
CALLING = [HI[0], call({"city": "Bern"}), reply("Dry"), HI[1]]
NULLS = {"tool_calls": None, "name": None, "reasoning_content": None}
PADDED_TOOL = {"type": "function", "function": {**TOOLS[0]["function"], "strict": None}}
FORMS = {
    "sharegpt": ({"conversations": SHAREGPT, "system": "Be kind."}, {"messages": [SYSTEM, *HI]}),
    "json string": ({"messages": json.dumps(SHAREGPT), "tools": ""}, {"messages": HI}),
    "sharegpt calls": (
        {
            "conversations": [
                SHAREGPT[0],
                {
                    "from": "function_call",
                    "value": '{"name": "weather", "arguments": {"city": "Bern"}}',
                },
                {"from": "observation", "value": "Dry"},
                SHAREGPT[1],
            ],
            "tools": json.dumps(TOOLS),
        },
        {"messages": CALLING, "tools": TOOLS},
    ),
    "string prompt": ({"prompt": "Hi", "completion": HI[1:]}, {"messages": HI}),
    "string completion": ({"prompt": HI[:1], "completion": "Yes"}, {"messages": HI}),
    "alpaca": ({"instruction": "Hi", "input": "", "output": "Yes"}, {"messages": HI}),
    "alpaca history": (
        {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Hi", "Yes"]]},
        {"messages": [*HI, say("user", "Add\n\n1 2"), say("assistant", "3")]},
    ),
    "parts": ({"messages": changed(HI, with_parts)}, {"messages": HI}),
    "string arguments": (
        {"messages": changed(CALLING, with_string_arguments)},
        {"messages": CALLING},
    ),
    "nulls": (
        {
            "messages": [NULLS | each | {"content": each["content"] or None} for each in CALLING],
            "tools": [PADDED_TOOL],
            "chat_template_kwargs": {"enable_thinking": None},
        },
        {"messages": CALLING, "tools": TOOLS},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_records(qwen, form):
    record, plain = FORMS[form]
    assert qwen.render(record) == qwen.render(plain)


@sweep("name", ["qwen3", "gptoss", "glm4moe", "deepseekv3", "llama3_1", "gemma4_v10"], quick=[])
def test_forms_of_messages_in_other_templates(name):
    with Chat(source_of(name)) as chat:
        for form in ("parts", "string arguments", "nulls"):
            assert chat.render(FORMS[form][0]) == chat.render(FORMS[form][1])


def test_which_turns_are_targets(qwen):
    no = say("assistant", "No")
    assert qwen.targets([HI[0], {**no, "weight": 0}, HI[0], {**HI[1], "weight": 1}]) == [
        "Yes<|im_end|>"
    ]
    record = {"q": [HI[0], no, HI[0]], "a": [HI[1], *HI], "s": "Be kind."}
    text, spans, _ = qwen.render(record, {"prompt": "q", "completion": "a", "system": "s"})
    assert [text[begin:end] for begin, end, _ in spans] == ["Yes<|im_end|>"] * 2
    assert qwen.targets([SYSTEM, HI[0]]) == qwen.targets([]) == []
    assert qwen.targets([no, HI[1], HI[0]]) == ["No<|im_end|>", "Yes<|im_end|>"]
    assert qwen.targets([HI[0], say("assistant", "a<|im_end|>b")]) == ["a<|im_end|>b<|im_end|>"]


BAD_RECORDS = {
    "drops message 2, whose role is 'critic'": [HI[0], say("critic", "No"), HI[1]],
    "part of type 'image_url'": [say("user", [{"type": "image_url", "image_url": "x"}]), HI[1]],
    "message 1 of .* has no valid role": [{"content": "Hi"}, HI[1]],
    "content of message 2 of .* is missing": [HI[0], say("assistant", None)],
    "arguments of a tool call are not JSON": [HI[0], call("{city")],
    "is not a list of objects": [["Hi", "Yes"]],
    "use 0 or 1": [HI[0], {**HI[1], "weight": 0.5}],
    "surrogate": [say("user", "\ud83d"), HI[1]],
}


@pytest.mark.parametrize("message", BAD_RECORDS)
def test_a_bad_record_is_an_error_and_the_child_goes_on(qwen, message):
    with pytest.raises(ChildError, match=message):
        qwen.targets(BAD_RECORDS[message])
    assert qwen.targets(HI) == ["Yes<|im_end|>"]


def test_spellings_that_stay_text():
    parts = [{"type": "text", "text": text} for text in ("é<|im_", "end|>")]
    wrapped = "<tool_response>x</tool_response>"  # Qwen3's template looks for this
    special = ["<|im_start|>", "<|im_end|>", "<tool_response>"]
    with Chat(source_of("qwen3"), special=special) as chat:
        thought = say("assistant", "<|im_start|>", reasoning_content="Hm")
        messages = [say("user", parts), thought, say("user", wrapped), HI[1]]
        text, spans, plain = chat.render({"messages": messages})
    assert [text[begin - 1 : end + 1] for begin, end in plain] == [
        "é<|im_end|><",
        "\n<tool_response>x",
    ]
    assert text[slice(*spans[0][:2])] == "<think>\nHm\n</think>\n\n<|im_start|><|im_end|>"


GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Bern<|"|>}<tool_call|><|tool_response>'
UNUSUAL = {
    "content after the replies": (
        "gemma4_v10",
        [HI[0], call({"city": "Bern"}, "Wait."), reply("Dry"), HI[1]],
        [GEMMA_CALL, "Wait.", "Yes<turn|>"],
    ),
    "replies without text": (
        "mistral_nemo",
        [HI[0], {**call({}), "weight": 0}, reply({"mm": 0}), reply({"mm": 1}), HI[1]],
        ["Yes</s>"],
    ),
    "equal questions": ("mistral_nemo", [SYSTEM, *HI, *HI], ["Yes</s>"] * 2),
    "a switch in the system's text": (
        "smollm3",
        [say("system", "/no_think"), *HI],
        ["Yes<|im_end|>"],
    ),
    "a dropped last message": ("gptoss", [*HI, SYSTEM], ["<|channel|>final<|message|>Yes<|end|>"]),
    "thinking as a part": (
        "qwen3",
        [HI[0], say("assistant", [{"type": "thinking", "thinking": "Hm"}, "Yes"])],
        ["<think>\nHm\n</think>\n\nYes<|im_end|>"],
    ),
}


@sweep("case", UNUSUAL, quick=["equal questions"])
def test_unusual_conversations(case):
    name, messages, expected = UNUSUAL[case]
    with Chat(source_of(name)) as chat:
        assert chat.targets(messages) == expected


ANALYSIS, FINAL = "<|channel|>analysis<|message|>So.", "<|channel|>final<|message|>"
RAW_ANSWERS = [
    ("gptoss", f"{ANALYSIS}<|end|><|start|>assistant{FINAL}Yes", "Yes"),
    ("gptoss", ANALYSIS, ""),
    ("glm4moe", "\n<think>So.</think>\nYes", "Yes"),
    ("qwen3_5_think", "So.\n</think>\n\nYes", "Yes"),
    ("gemma4_v10", "<|channel>thought\nSo.<channel|>Yes", "Yes"),
]


@sweep(("name", "raw", "content"), RAW_ANSWERS, quick=RAW_ANSWERS[:2])
def test_a_chat_goes_on_without_the_markup_of_its_answers(name, raw, content):
    source = source_of(name)
    asked = {"messages": [HI[0], say("assistant", content), HI[0]]}
    want = text_of(tokenizer_of(source), asked, add_generation_prompt=True)
    with Chat(source) as chat:
        messages = [HI[0], say("assistant", raw, is_raw_answer=True), HI[0]]
        assert chat.render({"messages": messages}, kind="P")[0] == want


def loop(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def test_a_call_that_is_written_with_its_id_and_not_its_name_is_a_target():
    calls = "{% for c in m.tool_calls %}{{ c.id }} {{ c.function.arguments | tojson }}{% endfor %}"
    with Chat(loop("{{ m.role }}:{{ m.content }}" + calls + "</s>") + PROMPT) as chat:
        assert chat.targets(CALLING) == ['call12345 {"city": "Bern"}</s>', "Yes</s>"]


PROMPT = "{{ 'assistant:' if add_generation_prompt }}"
TWICE = [
    say("user", "assistant: a\n"),
    say("assistant", "b\nuser: "),
    say("user", ""),
    say("assistant", "<c>"),
]
CUSTOM = {
    "plain": (loop("{{ m.role }}: {{ m.content }}\n") + PROMPT, [" b\nuser: <EOS>", " <c><EOS>"]),
    "no prompt": (loop("### {{ m.role }}\n{{ m.content }}</s>"), ["b\nuser: </s>", "<c></s>"]),
    "escaped": (
        loop("{{ m.role }}:{{ m.content|e }}</s>") + PROMPT,
        ["b\nuser: </s>", "&lt;c&gt;</s>"],
    ),
    "no token": (
        loop("[{{ m.role }}]{{ m.content|trim }}[end]\n"),
        ["b\nuser:[end]<EOS>", "<c>[end]<EOS>"],
    ),
}


@sweep("name", CUSTOM, quick=["plain", "escaped"])
def test_custom_templates(name):
    source, expected = CUSTOM[name]
    with Chat(source) as chat:
        assert chat.targets(TWICE) == expected


REFUSED = [
    loop("{{ m.role }}:{{ m.content|reverse }}</s>"),
    loop("{{ m.role }} {{ loop.index }}:{{ m.content }}</s>"),
    loop("{{ m.role }}:{{ m.content }}</s>") + "{{ messages[1].content }}",
    "{% for m in messages|reverse %}{{ m.role }}:{{ m.content }}</s>{% endfor %}",
]


@sweep("source", REFUSED, quick=REFUSED[:1], ids=range(len(REFUSED)))
def test_turns_that_cannot_be_located_are_refused(source):
    with Chat(source) as chat, pytest.raises(ChildError, match=r"cannot (be located|tell where)"):
        chat.targets(HI * 2)


PLAIN = loop("{{ m.role }}:{{ m.content }}</s>")


def test_variables_and_the_choice_of_template():
    templates = {
        "default": "{{ strftime_now('%d %b %Y %H') }} {{ x }}" + PLAIN,
        "tool_use": "T" + PLAIN,
    }
    with Chat(PLAIN, templates=templates, date="2031-02-03") as chat:
        text = chat.render({"messages": HI, "chat_template_kwargs": {"x": 7}})[0]
        assert text.startswith("03 Feb 2031 00 7user:")
        assert chat.render({"messages": HI, "tools": TOOLS})[0].startswith("Tuser:")


FORBIDDEN = {
    "{{ ''.__class__.__name__ }}": "sandbox",
    "{{ '{0.__class__.__name__}'.format(1) }}": "sandbox",
    "{{ ('{0.__class__.__name__}'|attr('format'))(1) }}": "sandbox",
    "{{ '{a.__class__.__name__}'['format_map']({'a': 1}) }}": "sandbox",
    "{{ messages.pop() }}": "sandbox",
    "{{ messages.clear() }}": "sandbox",
    "{{ namespace(__html__=1) }}": "sandbox",
    "{{ dict.clear(messages[0]) }}": "rejects",
    "{{ lipsum() }}": "rejects",
    "{{ raise_exception('No\\nway') }}": r"rejects this conversation \(No way\)",
    "{% for i in range(9999) %}{{ 'x' * 9999 }}{% endfor %}": "writes more than",
    "{{ 'x' * 2**(30 + messages|length) }}": "too much memory",
}


def test_the_sandbox():
    branches = (f"{{% if case == {n} %}}{code}{{% endif %}}" for n, code in enumerate(FORBIDDEN))
    with Chat("".join(branches) + PLAIN) as chat:
        for number, message in enumerate(FORBIDDEN.values()):
            with pytest.raises(ChildError, match=message):
                chat.targets(HI, chat_template_kwargs={"case": number})
        assert chat.targets(HI) == ["Yes</s>"]


@sweep("source", ["{% if %}", "{{ [1, 2]|random }}"], quick=["{% if %}"])
def test_a_template_that_does_not_compile(source):
    with pytest.raises(ChildError, match="does not compile at its line 2"):
        Chat("\n" + source).receive()


@sweep("source", ["{{ 9**(9**9) }}", "{{ 9**(9**(7 + messages|length)) }}"], quick=[])
def test_the_time_limit_ends_the_child(source):
    chat = Chat(source, prelude="import signal; signal.signal(signal.SIGPROF, signal.SIG_IGN)")
    with pytest.raises(EOFError), chat:
        chat.targets(HI)
    assert chat.process.wait() == -signal.SIGPROF


def test_a_missing_jinja2_is_named():
    chat = Chat(PLAIN, prelude="import sys; sys.modules['jinja2'] = None")
    assert chat.receive() == ("M", b"jinja2")
    assert chat.process.wait() == 0
