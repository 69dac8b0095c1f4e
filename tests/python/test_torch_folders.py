"""Tests from_pretrained's keywords, and the files that are saved along with a pretrained model."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import moiety.torch as mt
import pytest
import torch
from compare import same
from launch import launch
from moiety.torch._importing import command
from reference import load_model, save_model
from safetensors.torch import save_file
from support import assert_same_tensors, tensors
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

OTHER_FILES = ("tekken.json", "cl100k.tiktoken", "tokenizer.model.v3", "vocab.json", "merges.txt")
TEMPLATES = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}


def save_tokenizer(folder, word="a", templates=TEMPLATES):
    words = Tokenizer(models.WordLevel({word: 0}, word))
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates).save_pretrained(folder)


def other_files(folder):
    """Returns the folder's files, except the weights, their configs and mt.save's metadata."""
    ours = ("model.safetensors", "config.json", "generation_config.json", "state.pt", "moiety.json")
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in ours)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_revision_cache_dir_and_subfolder(monkeypatch):
    entry = Path("cache/models--some--model")
    (entry / "refs").mkdir(parents=True)
    for number, branch in enumerate(["main", "v2"], 1):
        (entry / "refs" / branch).write_text(str(number) * 40)
        for part, size in (("", 0.1), ("part", 0.3)):
            folder = entry / "snapshots" / (str(number) * 40) / part
            save_model(folder, initializer_range=number * size)
    monkeypatch.setenv("HF_HUB_CACHE", "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "cache")
    for keywords, folder in [
        ({"local_files_only": True, "token": False, "trust_remote_code": True}, "1" * 40),
        ({"revision": "v2"}, "2" * 40),
        ({"revision": "2" * 40, "cache_dir": "cache"}, "2" * 40),
        ({"revision": "v2", "subfolder": "part"}, "2" * 40 + "/part"),
        ({"subfolder": "part"}, "1" * 40 + "/part"),
    ]:
        want = load_model(entry / "snapshots" / folder).state_dict()
        same(mt.from_pretrained("some/model", **keywords).state_dict(), want)
    same(mt.from_pretrained(entry / "snapshots" / ("1" * 40), subfolder="part").state_dict(), want)
    for keywords in ({"revision": "v3"}, {"cache_dir": "elsewhere"}):
        with pytest.raises(ValueError, match=r"hf download some/model --(revision|cache-dir)"):
            mt.from_pretrained("some/model", **keywords)


def test_no_keyword_is_ignored():
    save_model(auto_map={"AutoModelForCausalLM": "theirs.Model"})
    for keywords, kind, message in [
        ({"revision": "v2"}, ValueError, "a folder, which has no revisions"),
        ({"force_download": True}, ValueError, "downloads nothing"),
        ({"trust_remote_code": True}, NotImplementedError, "transformers' own model"),
        ({"quantization_config": {"bits": 4}}, ValueError, "quantized"),
        ({"code_revision": "v2"}, TypeError, "code_revision is not a key"),
        ({"gguf_file": "model.gguf"}, TypeError, "gguf_file is not a key"),
        ({"variant": "fp16"}, TypeError, "variant is not a key"),
        ({"torch_dtype": torch.float16}, TypeError, "no keyword torch_dtype; pass dtype"),
    ]:
        with pytest.raises(kind, match=message):
            mt.from_pretrained("start", **keywords)
    Path("start/adapter_config.json").write_text("{}")
    with pytest.raises(NotImplementedError, match="also holds a PEFT adapter"):
        mt.from_pretrained("start")


def test_the_tokenizer_and_templates_are_saved_with_the_model():
    save_tokenizer(save_model())
    for name in (*OTHER_FILES, "chat_template.json"):
        Path("start", name).write_text(name)
    want = other_files("start")
    mt.save("plain", load_model("start"))
    launch(None, sys.executable, "-m", "moiety", "import", "start", "imported")
    model = mt.from_pretrained("start")
    shutil.rmtree("start")  # as when a run prunes the checkpoint
    mt.save("saved", model)
    mt.save("saved", model)
    assert "additional_chat_templates/tool_use.jinja" in want
    assert other_files("saved") == other_files("plain") == other_files("imported") == want


def test_a_saved_tokenizer_is_the_models_unless_the_user_has_put_one_there():
    save_tokenizer(save_model("first"))
    save_tokenizer(save_model("second"), "b", None)
    first, second = map(mt.from_pretrained, ("first", "second"))
    mt.save("saved", first)
    assert AutoTokenizer.from_pretrained("saved").chat_template == TEMPLATES
    mt.save("saved", second)
    assert other_files("saved") == other_files("second")
    Path("saved/chat_template.jinja").write_text("mine")
    mt.save("saved", first)
    assert other_files("saved") == other_files("first") | {"chat_template.jinja": b"mine"}
    save_tokenizer("own", "c", None)
    want = other_files("own")
    for _ in range(2):
        mt.save("own", first)
    assert other_files("own") == want


def test_a_config_lists_no_prediction_layer_that_is_not_saved():
    save_model(family="glm4_moe")
    config = json.loads(Path("start/config.json").read_text())
    Path("start/config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    assert command.run(["start", "imported"]) == 0
    model = mt.from_pretrained("start")
    mt.save("saved", model)
    model.save_pretrained("theirs")
    for folder in ("saved", "theirs", "imported"):
        assert AutoConfig.from_pretrained(folder).num_nextn_predict_layers == 0


def test_a_prediction_layer_is_saved_unchanged_while_it_follows_the_last_layer():
    stored = tensors(save_model("plain", family="glm4_moe"))
    save_model(family="glm4_moe", num_nextn_predict_layers=1)
    whole = stored | {
        f"model.layers.3.{name}.weight": torch.rand(38) for name in ("enorm", "hnorm")
    }
    save_file(whole, "start/model.safetensors")
    model = mt.from_pretrained("start")
    model.save_pretrained("start")
    shutil.copytree("start", "theirs")
    shutil.rmtree("start")
    mt.save("saved", model)
    mt.load("saved", model)
    for folder in ("saved", "theirs"):
        assert AutoConfig.from_pretrained(folder).num_nextn_predict_layers == 1
        assert_same_tensors(tensors(folder), whole)
    del model.model.layers[2]
    model.config.num_hidden_layers = 2
    mt.save("pruned", model)
    assert AutoConfig.from_pretrained("pruned").num_nextn_predict_layers == 0
    assert not any("enorm" in name for name in tensors("pruned"))


def test_wrapped_tensors_are_saved_without_a_config_that_would_misread_them():
    model = mt.from_pretrained(save_model())
    torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.gate)
    mt.save("saved", model)
    assert not Path("saved/config.json").exists()
    mt.load("saved", model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["out.GGUF"], "names a GGUF file"), (["out", "--json", "--json"], "--json is given twice")],
)
def test_import_refuses_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        sys.exit(command.run([str(save_model()), *arguments]))
    assert message in capsys.readouterr().err
    assert not Path(arguments[0]).exists()
