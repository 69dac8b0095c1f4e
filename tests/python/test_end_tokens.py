"""Tests that BOS and EOS appear once in the ids, and that saved models name the right EOS."""

import ctypes
import json
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from support import (
    BUILD,
    ODD_MODEL,
    RELEASE,
    metrics,
    moiety,
    record,
    refused,
    results,
    train,
    write_records,
    write_run,
)
from test_records import reference_loss_and_grads
from test_tokenizer_config import FROM_START, write_json
from texts import save_tokenizer, template, tokenize
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

EOS, IM_START = 2, 3


def save_with_post_processor(single, folder="words"):
    library = save_tokenizer("gpt2", folder)
    library.post_processor = template(single)
    library.save(f"{folder}/tokenizer.json")
    return library


def ids_without_post_processor(library, text):
    return library.encode(text, add_special_tokens=False).ids


def generate(model, prompt, *arguments):
    process = moiety("generate", model, "--prompt", prompt, "--max-tokens=12", *arguments, "--json")
    return json.loads(process.stdout)


@pytest.mark.parametrize(
    ("single", "text", "as_file", "as_record"),
    [
        ("<s> $A", "<s>a", "<s>a", "<s>a</s>"),
        ("<s> $A", "<s><s>a</s></s>", "<s><s>a</s></s>", "<s><s>a</s></s>"),
        ("<s> $A", "a<s></s>b", "<s>a<s></s>b", "<s>a<s></s>b</s>"),
        ("$A", "a</s>\n", "a</s>\n", "a</s>\n"),
        ("<s> $A </s>", "<s>a</s> \n\n", "<s>a</s> \n\n", "<s>a</s> \n\n"),
        ("<s> $A </s>", "a</s>\nb\n", "<s>a</s>\nb\n</s>", "<s>a</s>\nb\n</s>"),
        ("</s> $A", "</s>", "</s>", "</s></s>"),
        ("</s> <s> $A", "</s><s>a", "</s><s>a", "</s><s>a</s>"),
        ("</s> <s> $A", "<s>a", "</s><s>a", "</s><s>a</s>"),
        ("$A <s>", "a<s>", "a<s>", "a<s></s>"),
    ],
)
def test_bos_and_eos_are_not_added_if_the_text_has_them(single, text, as_file, as_record):
    library = save_with_post_processor(single)
    Path("a.txt").write_text(text)
    assert tokenize("a.txt") == ids_without_post_processor(library, as_file)
    records = write_records("a.jsonl", [{"text": text}] * 2)
    assert tokenize(records) == ids_without_post_processor(library, as_record) * 2


def test_no_chunk_boundary_follows_the_final_eos():
    """Each file puts a different byte of its ending at 32 KiB, where the first chunk would end."""
    library = save_tokenizer("metaspace")
    texts = [("a fox " * 6000)[: 2**15 - shift] + "a</s>\n \n \n" for shift in range(12)]
    for number, text in enumerate(texts):
        Path(f"{number:02}.txt").write_text(text)
    assert tokenize("*.txt", program=RELEASE) == [
        i for t in texts for i in ids_without_post_processor(library, t)
    ]


def test_the_bytes_tokenizer_repeats_a_newline_but_not_the_models_eos():
    train({"data.tokenizer": "bytes"}, "train.steps=0", "model.config.eos_token_id=0")
    records = write_records("a.jsonl", [{"text": text} for text in ("a\0", "b\n", "")])
    assert bytes(tokenize(records, tokenizer="out/latest")) == b"a\0b\n\0\0"
    assert bytes(tokenize(records, tokenizer="bytes")) == b"a\0\nb\n\n\n"


@pytest.mark.parametrize(
    ("prompt", "completion", "want"),
    [
        ("<s>Q", "yes</s>", ("<s>Q", "yes</s>")),
        ("<s>Q</s>\n", "yes</s>\n", ("<s>Q</s>\n", "yes</s>\n")),
        ("Q</s>", "", ("<s>Q</s>", "</s>")),
        ("", "<s>yes", ("<s>", "yes</s>")),
    ],
)
def test_a_prompt_completion_record_has_bos_and_eos_once(prompt, completion, want):
    library = save_with_post_processor("<s> $A", reference.save_model(vocab_size=900))
    write_records("a.jsonl", [{"prompt": prompt, "completion": completion}])
    train({**FROM_START, "data.train": "a.jsonl", "train.global_batch": 1, "train.steps": 1})
    ids = [ids_without_post_processor(library, text) for text in want]
    assert metrics()[0]["targets"] == len(ids[1])
    assert metrics()[0]["loss"] == pytest.approx(reference_loss_and_grads([ids])[0], abs=1e-5)


def test_a_generation_prompt_has_bos_once():
    library = save_with_post_processor(
        "<s> $A", reference.save_model(vocab_size=900, eos_token_id=None)
    )
    ids = torch.tensor([library.encode("the fox").ids])
    want = reference.load_model("start").generate(ids, max_new_tokens=12, do_sample=False)
    assert generate("start", "<s>the fox")["ids"] == want[0, ids.shape[1] :].tolist()


def generated_by_a_serialized_copy(prompt):
    """Opens a trainer for run.yaml, serializes and restores its model, and generates from that."""
    library, message = ctypes.CDLL(str(BUILD / "libmoiety.so")), ctypes.create_string_buffer(2048)
    run, trainer, copy, data, model = (ctypes.c_void_p() for _ in range(5))
    size, byref, pieces = ctypes.c_size_t(), ctypes.byref, []

    def call(name, *arguments):
        assert getattr(library, f"moiety_{name}")(*arguments, message) == 0, message.value

    @ctypes.CFUNCTYPE(
        ctypes.c_bool, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_size_t
    )
    def on_token(_user, _id, text, length):
        pieces.append(ctypes.string_at(text, length))
        return True

    call("run_load", byref(run), b"run.yaml", None, ctypes.c_size_t(0))
    call("trainer_open", byref(trainer), run, None)
    call("trainer_collect", byref(copy), trainer, 0, 0)
    call("model_serialize", copy, byref(data), byref(size))
    call("model_deserialize", byref(model), data, size, 1)
    greedy = (ctypes.c_int64 * 32)(12)  # The first field of the options is max_tokens.
    call("model_generate", model, prompt.encode(), greedy, on_token, None)
    for each in (model, copy):
        library.moiety_model_free(each)
    library.moiety_trainer_free(trainer)
    library.moiety_run_free(run)
    return b"".join(pieces).decode()


@pytest.mark.parametrize("generation", [{"eos_token_id": EOS}, {"use_cache": True}, None])
def test_a_fine_tuned_model_stops_at_the_eos_that_training_appends(generation):
    save_tokenizer("gpt2", reference.save_model(vocab_size=900, pad_token_id=0))
    write_json("start/tokenizer_config.json", {"eos_token": "<|im_start|>"})
    Path("start/generation_config.json").unlink()
    if generation:
        write_json("start/generation_config.json", generation)
    write_records("a.jsonl", [{"prompt": "Q", "completion": " yes"}])
    settings = {**FROM_START, "data.train": "a.jsonl", "train.global_batch": 1, "train.steps": 60}
    train({**settings, "optimizer.lr": 0.01, "optimizer.ema": 0.5}, program=RELEASE)
    for folder in ("out/latest", "out/latest/ema"):
        assert generate(folder, "Q")["text"] == " yes"
        model = reference.load_model(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        ids = model.generate(**tokenizer("Q", return_tensors="pt"), max_new_tokens=12)
        assert tokenizer.decode(ids[0]) == "Q yes<|im_start|>"
        assert model.generation_config.eos_token_id == [EOS, IM_START]
        assert generation or model.generation_config.pad_token_id == 0
    assert generated_by_a_serialized_copy("Q") == " yes"


def test_an_eos_id_in_the_run_file_is_added_to_the_generation_config():
    reference.save_model()
    train(FROM_START, "train.steps=0", "model.config={eos_token_id: 7}")
    assert GenerationConfig.from_pretrained("out/latest").eos_token_id == [EOS, 7]


@pytest.mark.parametrize("family", ["mixtral", "olmoe"])
@pytest.mark.parametrize("config", [None, {"model_max_length": 77}])
def test_a_new_model_is_saved_with_its_eos_token(family, config):
    library = save_tokenizer("gpt2")
    if config:
        write_json("words/tokenizer_config.json", config)
    model = {**ODD_MODEL, "model_type": family, "hidden_size": 60, "vocab_size": 900}
    train({"model.config": model, "data.tokenizer": "words"}, "train.steps=0")
    saved = AutoTokenizer.from_pretrained("out/latest")
    assert (saved.eos_token_id, len(saved)) == (EOS, library.get_vocab_size())
    assert GenerationConfig.from_pretrained("out/latest").eos_token_id == EOS
    assert not config or saved.model_max_length == 77


def test_the_eos_of_training_is_saved_when_two_config_files_disagree():
    save_tokenizer("gpt2", reference.save_model(vocab_size=900))
    write_json("start/tokenizer_config.json", {"eos_token": "<|im_start|>"})
    write_json("start/special_tokens_map.json", {"eos_token": "</s>"})
    train(FROM_START, "train.steps=0")
    assert tokenize(write_records("a.jsonl", [{"text": ""}]), tokenizer="start") == [IM_START]
    assert AutoTokenizer.from_pretrained("out/latest").eos_token_id == IM_START


@pytest.mark.parametrize(
    ("model_eos", "saved_eos"), [(None, 10), (0, 0), (33, 33), (200, 10), (257, 10)]
)
def test_the_saved_bytes_tokenizer_has_an_eos_token_and_keeps_its_ids(model_eos, saved_eos):
    text = "a\n\n b!\0" + "".join(map(chr, range(400)))
    model = {**ODD_MODEL, "eos_token_id": model_eos}
    train({"model.config": model, "data.tokenizer": "bytes"}, "train.steps=0")
    saved = AutoTokenizer.from_pretrained("out/latest")
    assert saved.decode(saved.encode(text), skip_special_tokens=True) == text
    saved.save_pretrained("again")
    for folder in ("out/latest", "again"):
        saved = AutoTokenizer.from_pretrained(folder)
        assert (saved.eos_token_id, saved.encode(saved.eos_token)) == (saved_eos, [saved_eos])
        assert (len(saved), saved.encode(text)) == (256, list(text.encode()))
    model = AutoModelForCausalLM.from_pretrained("out/latest")
    assert model.generation_config.eos_token_id == model_eos

    Path("a.txt").write_bytes(b"\xff\r\n" * 9)  # Only `bytes` leaves these unchanged.
    assert bytes(tokenize("a.txt", tokenizer="again")) == b"\xff\r\n" * 9
    train({**FROM_START, "model.from": "out", "output.dir": "next"}, "train.steps=0")
    assert record("next/latest")["settings"]["data.tokenizer"] == "bytes"


def test_text_for_a_model_without_a_tokenizer_needs_a_tokenizer_argument():
    model = reference.load_model(reference.save_model(vocab_size=900, eos_token_id=None))
    library, text = save_tokenizer("gpt2"), "The quick brown fox didn't jump. " * 9
    Path("a.txt").write_text(text)
    for key in ("data.train", "data.valid"):
        refused(
            "train", write_run({**FROM_START, key: "a.txt"}), saying=["a.txt", "data.tokenizer"]
        )
    refused("eval", "start", "--data", "a.txt", saying=["a.txt", "--tokenizer"])
    refused("generate", "start", "--prompt", "a", saying=["start", "--tokenizer"])
    refused("generate", "start", "--prompt", "a", "--tokenizer=gone", saying=["gone"])
    assert not Path("out").exists()

    for name, ids in [("words", library.encode(text).ids), ("bytes", list(text.encode()))]:
        process = moiety(
            "eval", "start", "--data=a.txt", "--seq-len=30", "--tokenizer", name, "--json"
        )
        want = reference.mean_loss(model, ids, 30)
        assert json.loads(process.stdout)["loss"] == pytest.approx(want, abs=1e-5)
        all_ids = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)
        assert (
            generate("start", text, "--tokenizer", name)["ids"] == all_ids[0, len(ids) :].tolist()
        )


def test_a_model_that_was_trained_on_bytes_needs_no_tokenizer_argument():
    Path("a.txt").write_text("The quick brown fox didn't jump. " * 9)
    np.save("bytes.npy", list(Path("a.txt").read_bytes()))
    train({"data.train": "a.txt", "output.dir": "start"})
    assert generate("start", "a") == generate("start", "a", "--tokenizer=bytes")
    train({**FROM_START, "data.train": "a.txt"})
    train({**FROM_START, "data.train": "bytes.npy", "output.dir": "from-ids"})
    assert results() == results("from-ids")
