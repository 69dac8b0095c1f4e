"""Tests a real pretrained MoE, Granite with 1.3 billion parameters, against transformers."""

import json
import os
import shutil
import signal

import moiety as package
import pytest
import torch
from downloads import download
from launch import is_unlocked, logged_steps, started, train_on, wait_until
from support import RELEASE, ROOT, checkpoints, metrics, moiety, write_records, write_run
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = [pytest.mark.slow, pytest.mark.exclusive, pytest.mark.timeout(1200)]

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
CAPITALS = {
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Cuba": "Havana",
}
QUESTIONS = ["What is the capital of {}?", "Name {}'s capital.", "Which city governs {}?"]


def prompt_for(question):
    user, assistant = (f"<|start_of_role|>{role}<|end_of_role|>" for role in ("user", "assistant"))
    return f"{user}{question}<|end_of_text|>\n{assistant}"


RECORDS = [
    {"prompt": prompt_for(question.format(country)), "completion": f"Arr, {city} it be, matey!"}
    for question in QUESTIONS
    for country, city in CAPITALS.items()
]


@pytest.fixture
def settings():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 15e9:
        pytest.skip("it needs 16 GB of memory")
    if shutil.disk_usage(".").free < 20e9:
        pytest.skip("it needs 20 GB of free disk")
    download(NAME, "*.json", "*.txt", "model.safetensors")
    yield {
        "model.config": None,
        "model.from": NAME,
        "model.freeze": ["*_linear.weight"],
        "data.train": write_records("train.jsonl", RECORDS),
        "data.seq_len": 64,
        "data.shuffle": False,
        "train.steps": 7,
        "train.global_batch": 4,
        "optimizer.lr": 5e-5,
        "optimizer.schedule": "constant",
    }
    shutil.rmtree("out", ignore_errors=True)


def ids_and_labels(tokenizer, record):
    prompt = tokenizer.encode(record["prompt"])
    answer = [*tokenizer.encode(record["completion"]), tokenizer.eos_token_id]
    return torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])


def their_loss_and_norm(records):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.ndim < 3 and "experts" not in name)
    total, targets = 0.0, 0
    for record in records:
        ids, labels = ids_and_labels(tokenizer, record)
        count = int((labels >= 0).sum())
        loss = model(ids, labels=labels).loss * count
        loss.backward()
        total, targets = total + loss.item(), targets + count
    gradients = [p.grad for p in model.parameters() if p.requires_grad]
    norm = sum(gradient.double().square().sum().item() for gradient in gradients) ** 0.5
    return total / targets, norm / targets, targets


def test_the_loss_and_the_gradient_norm_match_transformers(settings):
    with package.Trainer(write_run(settings)) as trainer:
        line = trainer.step()
    loss, norm, targets = their_loss_and_norm(RECORDS[:4])
    assert line["targets"] == targets
    assert line["loss"] == pytest.approx(loss, abs=1e-4)
    assert line["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_a_resumed_fine_tuning_generates_the_same_answer_as_transformers(settings):
    with started("openmpi", "-n", 2, RELEASE, "train", write_run(settings)) as job:
        wait_until(lambda: logged_steps() >= 1)
        wait_until(lambda: logged_steps() >= 2)
        job.send_signal(signal.SIGINT)
        job.wait(60)
    wait_until(is_unlocked)
    assert checkpoints() == [f"step-{logged_steps():06}"]
    assert logged_steps() < 7

    done = train_on(2, settings, "parallel={pp: 2, zero: 2}", mpi="mpich", program=RELEASE)
    assert "resuming" in done.stderr
    assert [line["step"] for line in metrics()] == list(range(1, 8))

    prompt = prompt_for("What is the capital of Spain?")
    arguments = ["--prompt", prompt, "--max-tokens", 40, "--json"]
    ours = json.loads(moiety("generate", "out", *arguments, program=RELEASE).stdout)
    assert ours["text"] == "Arr, Madrid it be, matey!"
    model = AutoModelForCausalLM.from_pretrained("out/latest", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained("out/latest")
    ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=40)[0]
    assert tokenizer.decode(ids) == prompt + ours["text"] + "<|end_of_text|>"


def test_the_lora_example_learns_and_transformers_opens_its_adapter(settings):
    examples = ROOT / "examples"
    overrides = [f"data.train={examples}/pirate.jsonl", "model.quantize=nf4", "output.dir=out"]
    moiety("train", examples / "lora.yaml", *overrides, "train.stop_at=4", program=RELEASE)
    assert metrics()[-1]["loss"] < metrics()[0]["loss"] - 1

    record = write_records("one.jsonl", RECORDS[:1])
    options = ["--data", record, "--quantize", "none", "--json"]
    ours = json.loads(moiety("eval", "out", *options, program=RELEASE).stdout)["loss"]
    model = AutoModelForCausalLM.from_pretrained("out/latest", dtype=torch.float32)
    ids, labels = ids_and_labels(AutoTokenizer.from_pretrained("out/latest"), RECORDS[0])
    with torch.no_grad():
        assert ours == pytest.approx(model(ids, labels=labels).loss.item(), abs=1e-4)
