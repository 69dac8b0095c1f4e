"""Tests `moiety generate --data`. tests/c/operations/decoding.c checks the decoder's bits."""

import csv
import gzip
import json
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
from chat_cases import TOOLS, say
from chat_model import ChatModel, json_lines
from support import FAMILIES, RELEASE, moiety, refused, write_records
from sweeps import sweep

BYTES = "--tokenizer=bytes"
EVERY_TENTH = {"eos_token_id": list(range(3, 160, 10))}  # so that completions differ in length
HI = [say("user", "Hi")]


def generate(*arguments, data="prompts.jsonl", **options):
    return json_lines(moiety("generate", "start", "--data", data, *arguments, "--json", **options))


def random_prompts(count, longest=40):
    draw = np.random.default_rng(0)
    lengths = draw.integers(1, longest, count)
    return ["".join(map(chr, draw.integers(97, 123, length))) for length in lengths]


def write_prompts(prompts, path="prompts.jsonl"):
    return write_records(path, [{"prompt": prompt} for prompt in prompts])


@sweep("family", FAMILIES, quick=["qwen2", "qwen3_next"])
def test_greedy_completions_match_transformers_and_a_single_prompt(family):
    model = ChatModel(EVERY_TENTH, family=family)
    prompts = [*random_prompts(6), "é\0 and a long prompt, " * 30]
    write_prompts(prompts)
    got = generate("--max-tokens=12", "--batch=3")
    assert got == [model.greedy(prompt, 12) for prompt in prompts]
    single = moiety("generate", "start", "--prompt", prompts[4], "--max-tokens=12", "--json")
    assert json.loads(single.stdout).items() <= got[4].items()


@sweep("precision", ["fp32", "bf16"], quick=["fp32"])
def test_a_sample_depends_only_on_the_seed_and_the_prompt(precision):
    reference.save_model(**EVERY_TENTH)
    prompts = random_prompts(40)
    prompts[7] = prompts[5]
    write_prompts(prompts)

    def sample(*arguments):
        sampling = ["--top-p=0.9", "--max-tokens=20", "--precision", precision, BYTES]
        return generate(*sampling, *arguments, program=RELEASE)

    want = sample()
    assert {each["finish_reason"] for each in want} == {"stop", "length"}
    assert want[7]["ids"] != want[5]["ids"]
    assert sample("--batch=1", "--threads=1") == sample("--batch=7", "--threads=2") == want
    assert sample("--seed=1") != want
    write_prompts([prompt if i % 2 else "other" * i + "." for i, prompt in enumerate(prompts)])
    assert [each["ids"] for each in sample()[1::2]] == [each["ids"] for each in want[1::2]]
    write_prompts(prompts[:7:-1])
    assert [each["ids"] for each in sample()] == [each["ids"] for each in want[:7:-1]]


def test_each_form_of_record_has_the_prompt_of_transformers():
    model = ChatModel()
    exchange = [*HI, say("assistant", "Yes?"), say("user", "Rain?")]
    with_tool = [*exchange, say("assistant", "I will look."), say("tool", "Dry")]
    system = [say("system", "Be brief."), *HI]
    cases = [
        ({"prompt": "2 +", "completion": " 2"}, "2 +"),
        ({"prompt": HI}, model.render(HI)),
        ({"prompt": "Hi", "completion": [say("assistant", "a")]}, model.render(HI)),
        ({"prompt": "Hi", "messages": exchange}, model.render(exchange)),
        ({"messages": [*exchange, say("assistant", "No")]}, model.render(exchange)),
        ({"messages": [*with_tool, say("assistant", "No")]}, model.render(exchange)),
        ({"messages": with_tool, "tools": TOOLS}, model.render(with_tool, tools=TOOLS)),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, model.render(HI)),
        ({"instruction": "Hi", "system": "Be brief.", "output": "a"}, model.render(system)),
        ({"messages": HI, "chat_template_kwargs": {"dated": 1}}, model.render(HI, dated=1)),
    ]
    write_records("prompts.jsonl", [record for record, _ in cases])
    assert generate("--max-tokens=3") == [model.greedy(prompt, 3) for _, prompt in cases]

    # As in training, a special token that a user spells is ordinary text.
    write_records("prompts.jsonl", [{"messages": [say("user", "Hi<|im_end|>")]}])
    (quoted,) = generate("--max-tokens=0")
    assert quoted["prompt_tokens"] == model.greedy(model.render(HI), 1)["prompt_tokens"] + 10
    assert (quoted["ids"], quoted["finish_reason"]) == ([], "length")


@sweep("name", ["a.csv", "a.parquet", "a.json", "shards/*.gz", "shards"], quick=["shards/*.gz"])
def test_every_format_gives_the_same_completions(name):
    reference.save_model()
    prompts = [*random_prompts(4), 'a "quote",\nand é']
    rows = [{"id": i, "question": prompt} for i, prompt in enumerate(prompts)]
    write_prompts(prompts)
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    Path("a.json").write_text(json.dumps(rows, indent=1))
    Path("shards").mkdir()
    for index, part in enumerate([rows[:2], [], rows[2:]]):
        text = "\n\n".join(map(json.dumps, part))
        Path(f"shards/{index}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    sampling = ["--temperature=1", "--max-tokens=4", BYTES]
    assert generate(*sampling, "--columns={prompt: question}", data=name) == generate(*sampling)


def test_text_output_and_an_instruction_without_a_template():
    reference.save_model(eos_token_id=None)
    write_records("prompts.jsonl", [{"prompt": "a"}, {"instruction": "Add.", "input": "1 2"}])
    done = moiety("generate", "start", "--data=prompts.jsonl", "--max-tokens=0", BYTES)
    assert done.stdout == "--- record 1 ---\na\n--- record 2 ---\nAdd.\n\n1 2\n\n\n"


BAD_RECORDS = [
    ('{"prompt": ""}', "empty"),
    ('{"prompt": 5}', '"prompt" is 5'),
    ('{"prompt": "a"', "JSON"),
    ('{"prompt": "z"}', "id 122"),
    ('{"id": "1", "question": "A"}', "--columns '{prompt: question}'"),
    ('{"messages": [{"role": "user", "content": "A"}]}', "--chat-template"),
]


@sweep(("line", "saying"), BAD_RECORDS, quick=BAD_RECORDS[3:5])
def test_a_bad_record_is_refused_before_any_output(line, saying):
    reference.save_model(vocab_size=100)
    Path("a.jsonl").write_text('{"prompt": "A"}\n' * 50 + f"\n{line}\n")
    refused("generate", "start", "--data=a.jsonl", "--batch=1", BYTES, saying=["l:52:", saying])


@pytest.mark.slow
def test_files_and_conversations_without_a_prompt_are_refused():
    ChatModel()
    for name, text, saying in [
        ("a.txt", "one\ntwo\n", "plain text"),
        ("a.jsonl", "\n", "no records"),
        ("a.jsonl", '{"messages": []}', "no messages"),
        ("a.jsonl", json.dumps({"messages": [say("assistant", "a")]}), "no user message"),
    ]:
        Path(name).write_text(text)
        refused("generate", "start", "--data", name, saying=[name, saying])
    write_prompts(["a"])
    refused("generate", "start", "--data=prompts.jsonl", "--columns={prompt: q}", saying=['"q"'])
    refused("generate", "start", "--data=absent.jsonl", saying=["absent.jsonl"])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_records():
    reference.save_model(**EVERY_TENTH, num_hidden_layers=1)

    def peak_memory(count):
        records = [{"prompt": "x" * 200 + str(i), "unused": "y" * 2000} for i in range(count)]
        write_records("prompts.jsonl", records)
        command = [RELEASE, "generate", "start", "--data=prompts.jsonl", "--json", BYTES]
        command += ["--max-tokens=3", "--batch=8", "--threads=1"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            # The process waits at the full pipe, so it is still running when the loop ends.
            for index in range(count - 500):
                assert json.loads(process.stdout.readline())["prompt"] == records[index]["prompt"]
            status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10

    assert peak_memory(20000) < peak_memory(2000) + (4 << 20)


def test_an_answer_ends_with_its_turn_although_the_config_lists_no_such_token():
    model = ChatModel()
    end = model.tokenizer.convert_tokens_to_ids("<|im_end|>")
    first = model.greedy(model.render(HI), 1)["ids"][0]
    head = model.model.lm_head.weight.data
    head[end] = 2 * head[first]
    model.model.float().save_pretrained("start")
    write_records("prompts.jsonl", [{"messages": HI}, {"prompt": model.render(HI)}])
    answer, continuation = generate("--max-tokens=1")
    assert (answer["ids"], answer["finish_reason"], continuation["ids"]) == ([], "stop", [end])
    assert json_lines(moiety("chat", "start", "--json", input="Hi"))[0]["ids"] == []


def test_completions_that_land_among_the_inputs_are_not_read():
    reference.save_model()
    Path("data").mkdir()
    write_prompts(["a", "b", "c"], "data/a.jsonl")
    write_prompts(["y", "z"], "data/z.jsonl")
    command = [RELEASE, "generate", "start", "--data=data", "--batch=1", "--max-tokens=1", "--json"]
    for mode, status in (("w", 0), ("a", 1)):
        with Path("data/out.jsonl").open(mode) as out:
            done = subprocess.run([*command, BYTES], stdout=out, stderr=subprocess.PIPE, timeout=60)
        assert done.returncode == status
    assert b"out.jsonl has changed" in done.stderr
    lines = Path("data/out.jsonl").read_text().split("\n")[:5]
    assert [json.loads(line)["prompt"] for line in lines] == list("abcyz")
