"""Tests multimodal wrappers: their configs and adapters, and the tensors that are carried along."""

import json
import os
import shutil
import signal
import subprocess
import warnings
from pathlib import Path

import pytest
import reference
import torch
from compare import close
from launch import logged_steps, train_on, wait_until
from lora_cases import (
    FROM_ADAPTER,
    FUSED,
    ONE_SGD_STEP,
    adapter_tensors,
    edit_tensors,
    loaded_both_ways,
    logits_of,
)
from peft import LoraConfig, get_peft_model
from quantized_cases import in_fp8, rewrite, set_quantization
from safetensors.torch import load_file
from support import (
    RELEASE,
    flip,
    moiety,
    random_ids,
    record,
    refused,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep
from test_copies import run_program
from texts import save_tokenizer
from transformers import GenerationConfig
from wrapper_models import (
    PREDICTION_LAYER,
    PROCESSOR_FILES,
    VISION,
    carried,
    config_of,
    edit_model_config,
    edit_weights,
    is_carried,
    load_wrapper,
    save_wrapper,
)

FROM_START = {"model.config": None, "model.from": "start"}
IDS = random_ids(23, 256)
EMBEDDING = "model.language_model.embed_tokens.weight"


def assert_is_whole(folder, want):
    assert carried(folder) == want
    for name in PROCESSOR_FILES:
        assert json.loads(Path(folder, name).read_text()) == {"name": name}


def assert_opens_both_ways(folder):
    ours = reference.our_logits(folder, IDS)
    for load in (load_wrapper, reference.load_model):
        close(ours, logits_of(load(folder), IDS), 1e-4)


@sweep("kind", VISION, quick=["qwen3_5_moe"])
def test_a_trained_wrapper_opens_as_the_class_that_it_came_from(kind):
    want, before = carried(save_wrapper(kind)), config_of("start")
    assert_opens_both_ways("start")
    train({**FROM_START, "optimizer.ema": 0.5})
    for folder in ("out/latest", "out/latest/ema"):
        assert_is_whole(folder, want)
        assert_opens_both_ways(folder)
    assert not tensors()[EMBEDDING].equal(tensors("start")[EMBEDDING])
    assert not any(map(is_carried, tensors(stem="optimizer/exp_avg")))
    after = config_of("out/latest")
    kept = before.keys() - {"text_config"}
    assert {key: after[key] for key in kept} == {key: before[key] for key in kept}
    report = json.loads(moiety("inspect", "out", "--json").stdout)
    assert (report["model_type"], report["trainer"]["format_version"]) == (kind, 3)
    assert not report["damage"]
    assert "unusable" not in report


def file_of(name, folder):
    index = json.loads(Path(folder, "model.safetensors.index.json").read_text())
    return Path(folder, index["weight_map"][name])


LAYOUTS = [(2, {"parallel.pp": 2}), (3, {"parallel.ep": 1, "parallel.zero": 3})]


@sweep(("ranks", "layout"), LAYOUTS, quick=LAYOUTS[:1])
def test_a_run_resumes_on_another_layout_without_its_initial_model(ranks, layout):
    want = carried(save_wrapper())
    settings = {**FROM_START, "optimizer.ema": 0.5, "output.save_every": 1, "output.keep": 0}
    train(settings, "output.dir=expected")
    train(settings, "train.stop_at=1")
    shutil.rmtree("start")
    train_on(ranks, {**settings, **layout})
    assert results() == results("expected")
    assert_is_whole("out/latest", want)
    first = file_of("mtp.fc.weight", "out/step-000001")
    assert all(map(is_carried, load_file(first)))
    for folder in ("out/step-000002", "out/step-000003", "out/step-000003/ema"):
        assert file_of("mtp.fc.weight", folder).samefile(first)


def test_damage_to_a_carried_tensor_is_found_on_resuming():
    save_wrapper()
    train(FROM_START, "train.stop_at=1")
    flip(file_of("mtp.fc.weight", "out/latest"), 1 << 20)
    assert "does not match its checksum" in train(FROM_START, status=2).stderr


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_the_initial_model_changes_before_the_first_save(is_overwritten):
    want = carried(save_wrapper())
    run = write_run({**FROM_START, "train.steps": 10**6, "output.save_every": 0})
    with subprocess.Popen([RELEASE, "train", run], stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_until(logged_steps)
            if is_overwritten:
                values = PREDICTION_LAYER["mtp.fc.weight"][1000:1010].numpy().tobytes()
                with open("start/model.safetensors", "r+b") as file:
                    os.pwrite(file.fileno(), b"?", file.read().index(values))
            else:
                shutil.rmtree("start")
            job.terminate()
            said = job.communicate(timeout=60)[1]
        finally:
            job.kill()
    if is_overwritten:
        assert "mtp.fc.weight cannot be carried over" in said
        assert not Path("out/latest").exists()
    else:
        assert_is_whole("out/latest", want)


@pytest.mark.slow
def test_a_job_holds_no_file_of_a_pruned_checkpoint():
    """On NFS, that would make the pruning fail."""
    save_wrapper()
    settings = {**FROM_START, "train.steps": 10**6, "output.save_every": 2, "output.keep": 1}
    train(settings, "train.stop_at=1")
    with subprocess.Popen([RELEASE, "train", "run.yaml"], stderr=subprocess.DEVNULL) as job:
        try:
            wait_until(lambda: not Path("out/step-000001").exists() and logged_steps() > 5)
            job.send_signal(signal.SIGSTOP)
            os.waitpid(job.pid, os.WUNTRACED)
            held = [os.readlink(path) for path in Path(f"/proc/{job.pid}/fd").iterdir()]
        finally:
            job.kill()
    assert [path for path in held if "model-00001" in path]
    assert not [path for path in held if "model-00001" in path and "(deleted)" in path]


@pytest.mark.slow
def test_convert_keeps_the_carried_dtypes_and_its_result_resumes():
    want = carried(save_wrapper())
    train(FROM_START, "output.dir=expected")
    train(FROM_START, "train.stop_at=1", "output.dir=first")
    moiety("convert", "first", "out/step-000001", "--shard-size", 5000)
    assert record("out/step-000001")["format_version"] == 3
    train(FROM_START)
    assert results()[0] == results("expected")[0]
    moiety("convert", "out", "half", "--dtype=fp16", "--weights-only")
    assert_is_whole("half", want)
    assert tensors("half")[EMBEDDING].dtype == torch.float16
    assert config_of("half")["text_config"]["dtype"] == config_of("half")["dtype"] == "float16"
    shutil.copytree("start", "other")
    moiety("diff", "start", "other")
    edit_weights("other", lambda all: all | {"mtp.fc.weight": -all["mtp.fc.weight"]})
    assert "mtp.fc.weight" in moiety("diff", "start", "other", status=1).stdout


@sweep(("mpi", "ranks"), [(None, 1), ("openmpi", 2)], quick=[(None, 1)])
def test_copies_and_serialized_models_have_the_carried_tensors(mpi, ranks):
    want = carried(save_wrapper())
    Path("start/tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    write_run({**FROM_START, "train.steps": 4, "optimizer.ema": 0.5, "parallel.pp": ranks})
    run_program("test_copies", mpi, ranks)
    for name in (f"weights.{ranks - 1}", "average.0", "state.0"):
        stored = load_file(name)
        for key, (_, _, data) in want.items():
            assert stored[key].flatten().view(torch.uint8).numpy().tobytes() == data
    folders = [path.parent for path in Path().glob("*/latest/config.json")]
    assert len(folders) > 1
    for folder in folders:
        assert_is_whole(folder, want)


def test_prediction_layers_are_carried_without_a_wrapper():
    edit_weights(reference.save_model(family="qwen3_next"), lambda all: all | PREDICTION_LAYER)
    train(FROM_START)
    saved = tensors()
    assert saved["mtp.fc.weight"].equal(PREDICTION_LAYER["mtp.fc.weight"])
    assert saved.keys() >= PREDICTION_LAYER.keys()
    reference.load_model("out/latest")


@pytest.mark.slow
def test_a_wrapper_in_fp8_is_read_and_its_quantized_prediction_layer_is_carried():
    shutil.copytree(save_wrapper(), "plain")
    stored, plain = {}, {}
    weights = {name: t for name, t in tensors("start").items() if not name.startswith("mtp.")}
    for name, value in (weights | {"mtp.q_proj.weight": torch.ones(9, 20)}).items():
        parts, plain[name] = in_fp8(name, value, [7, 16], torch.float32)
        stored |= parts
    rewrite("start", stored)
    rewrite("plain", plain)
    set_quantization("start", {"quant_method": "fp8", "weight_block_size": [7, 16]})
    assert reference.our_logits("start", IDS).equal(reference.our_logits("plain", IDS))
    train(FROM_START)
    assert_is_whole("out/latest", carried("start"))
    assert_opens_both_ways("out/latest")
    moiety("convert", "start", "floats", "--dtype=fp32")
    assert carried("floats") == carried("plain")


def test_a_tower_in_fp8_is_saved_as_its_values():
    """Without a quantization_config, transformers would take the codes for the values."""
    stored = tensors(save_wrapper("gemma4"))
    want = dict(stored)
    for name in [name for name in stored if name.endswith("_proj.linear.weight")]:
        parts, want[name] = in_fp8("a_proj.weight", stored[name], [3, 4], torch.float32)
        stored[name], stored[f"{name}_scale_inv"] = parts.values()
    assert len(stored) > len(want)
    shutil.copytree("start", "plain")
    edit_weights("plain", lambda _: want)
    edit_weights("start", lambda _: stored)
    set_quantization("start", {"quant_method": "fp8", "weight_block_size": [3, 4]})
    train(FROM_START, "output.save_every=1", "train.stop_at=2")
    train(FROM_START)
    train(FROM_START, "lora.rank=2", "output.dir=adapter")
    moiety("convert", "adapter", "merged", "--merge")
    for folder in ("out/latest", "merged"):
        assert carried(folder) == carried("plain")
        load_wrapper(folder)


# ---- Configs and names ----


OVERRIDES = ["vocab_size=903", "text_config={vocab_size: 903}"]


@sweep("override", OVERRIDES, quick=OVERRIDES[1:])
def test_new_tokens_and_a_new_tokenizer_keep_the_processor(override):
    want = carried(save_wrapper())
    save_tokenizer("gpt2")
    train({**FROM_START, "data.tokenizer": "words"}, f"model.config.{override}")
    assert config_of("out/latest")["text_config"]["vocab_size"] == 903
    assert_is_whole("out/latest", want)
    assert_opens_both_ways("out/latest")


def test_the_wrappers_keys_win_where_they_do_in_transformers():
    save_wrapper(tie_word_embeddings=True)
    Path("start/generation_config.json").unlink()
    text = {"tie_word_embeddings": False, "eos_token_id": 1, "bos_token_id": 7}
    edit_model_config("start", text, eos_token_id=[5, 6])
    close(reference.our_logits("start", IDS), logits_of(load_wrapper("start"), IDS), 1e-4)
    save_tokenizer("gpt2")
    train({**FROM_START, "data.tokenizer": "words"})
    assert_opens_both_ways("out/latest")
    generation = GenerationConfig.from_pretrained("out/latest")
    assert (generation.eos_token_id[:2], generation.bos_token_id) == ([5, 6], 7)


def test_errors_name_the_key_or_the_tensor():
    save_wrapper()
    command = ["train", write_run(FROM_START)]
    for stray in ("model.language_model.layers.0.stray.weight", "model.audio_tower.weight"):
        shutil.copytree("start", "other", dirs_exist_ok=True)
        edit_weights("other", lambda all, stray=stray: all | {stray: torch.ones(1)})
        refused(*command, "model.from=other", saying=[stray.split(".", 2)[-1], "no place"])
    refused(*command, "model.config.text_config={hiden_size: 3}", saying=["text_config.hiden_size"])
    edit_model_config("start", {"hidden_size": "wide"})
    refused(*command, saying=["config.json: text_config.hidden_size"])
    Path("start/config.json").write_text('{"model_type": "gemma4", "text_config": []}')
    refused(*command, saying=["config.json: text_config is []"])


def test_a_language_model_that_transformers_took_out_of_its_wrapper_loads():
    """transformers saves it with the language model's config and the wrapper's tensor names."""
    reference.load_model(save_wrapper()).float().save_pretrained("text")
    assert config_of("text")["model_type"] == "qwen3_5_moe_text"
    assert reference.our_logits("text", IDS).equal(reference.our_logits("start", IDS))


def test_a_wrappers_config_with_random_weights_gives_its_language_model():
    save_wrapper()
    assert "its language model alone" in train({"model.config": "start"}).stderr
    assert config_of("out/latest")["model_type"] == "qwen3_5_moe_text"
    close(
        reference.our_logits("out/latest", IDS),
        logits_of(reference.load_model("out/latest"), IDS),
        1e-4,
    )
    assert record()["format_version"] == 1


# ---- LoRA ----


@sweep("kind", VISION, quick=["gemma4"])
def test_an_adapter_opens_with_peft_and_merges_into_the_wrapper(kind):
    want = carried(save_wrapper(kind))
    # PEFT saves the module of such a tensor with the modules inside it.
    nested = ["router.*"] if kind == "gemma4" else ["0.linear_attn.A_log"]
    lora = {"lora.rank": 3, "lora.expert_rank": 2, "lora.also_train": ["embed_tokens", *nested]}
    train({**FROM_START, **ONE_SGD_STEP, **lora, "train.steps": 2})
    ours = reference.our_logits("out/latest", IDS)
    assert not torch.allclose(ours, reference.our_logits("start", IDS), atol=1e-3)
    for model in loaded_both_ways("out/latest"):
        close(ours, logits_of(model, IDS), 1e-4)
        assert not [
            name for name, _ in model.named_parameters() if "lora" in name and "vis" in name
        ]
    moiety("convert", "out", "merged", "--merge")
    assert_is_whole("merged", want)
    close(ours, logits_of(load_wrapper("merged"), IDS), 1e-4)


def save_peft_adapter(model, **options):
    """Only the language model's factors have been trained."""
    with warnings.catch_warnings(action="ignore"):
        config = LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **options)
        model = get_peft_model(model, config, autocast_adapter_dtype=False)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "vis" not in name:
                parameter.copy_((parameter + 0.05 * torch.randn_like(parameter)).float())
    model.save_pretrained("adapter")
    edit_tensors("adapter", lambda all: {name: t.float() for name, t in all.items()})
    return model


PEFT_CASES = [(kind, load) for kind in VISION for load in ("wrapper", "causal")]


@sweep(("kind", "load"), PEFT_CASES, quick=[("qwen3_5", "wrapper")])
def test_an_adapter_from_peft_loads_and_trains_on(kind, load):
    want = carried(save_wrapper(kind))
    base = (load_wrapper if load == "wrapper" else reference.load_model)("start")
    model = save_peft_adapter(
        base,
        target_modules=r"(?!.*vis).*\.[qo]_proj",
        target_parameters=None if kind == "qwen3_5" else FUSED,
        rank_pattern={"o_proj": 2},
        modules_to_save=["lm_head"],
    )
    logits = logits_of(model, IDS)
    close(reference.our_logits("adapter", IDS), logits, 1e-4)
    train({**FROM_ADAPTER, "train.steps": 0})
    for reloaded in loaded_both_ways("out/latest"):
        close(logits_of(reloaded, IDS), logits, 1e-4)
    save_tokenizer("gpt2", "adapter")
    moiety("convert", "adapter", "merged", "--merge")
    assert_is_whole("merged", want)
    close(logits_of(load_wrapper("merged"), IDS), logits, 1e-4)


def test_an_adapter_on_the_vision_tower_is_refused_unless_it_is_zero():
    model = save_peft_adapter(load_wrapper(save_wrapper()), target_modules=["q_proj", "qkv"])
    close(reference.our_logits("adapter", IDS), logits_of(model, IDS), 1e-4)
    (name,) = (name for name in adapter_tensors("adapter") if "qkv.lora_B" in name)
    edit_tensors("adapter", lambda all: all | {name: all[name] + 1})
    refused("train", write_run(FROM_ADAPTER), saying=[name, "only the language model"])
