"""The trainers of transformers and TRL give the results that they give on transformers' model."""

import os
from pathlib import Path

import moiety.torch as mt
import peft
import pytest
import torch
import transformers
from compare import close, same
from reference import load_model, save_model, save_with_tokenizer
from safetensors.torch import load_file
from support import random_ids
from torch_ranks import on_ranks

EXAMPLES = [{"input_ids": row, "labels": row} for row in random_ids(48 * 7).reshape(48, 7).tolist()]


def plain_model():
    return transformers.AutoModelForCausalLM.from_pretrained(
        "start", experts_implementation="eager"
    )


def arguments(folder, ranks=1, **changes):
    """Three clipped steps of 8 examples. A large epsilon keeps AdamW from amplifying rounding."""
    return {
        "output_dir": folder,
        "use_cpu": True,
        "max_steps": 3,
        "per_device_train_batch_size": 4 // ranks,
        "per_device_eval_batch_size": 4 // ranks,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "adam_epsilon": 1e-3,
        "max_grad_norm": 0.1,
        "logging_steps": 1,
        "save_steps": 1,
        "eval_strategy": "steps",
        "load_best_model_at_end": True,
        "disable_tqdm": True,
    } | changes


def full_trainer(model, folder, ranks=1):
    options = transformers.TrainingArguments(**arguments(folder, ranks))
    return transformers.Trainer(model, options, train_dataset=EXAMPLES, eval_dataset=EXAMPLES[:4])


def lora_trainer(model, folder, ranks=1, **changes):
    """TRL's defaults, but in fp32. The balance loss is off, as it depends on the micro-batches."""
    import datasets
    import trl

    rows = [example["input_ids"][: 3 + i % 5] for i, example in enumerate(EXAMPLES)]
    data = datasets.Dataset.from_dict({"input_ids": rows})
    keys = {"bf16": False, "router_aux_loss_coef": 0, "pad_to_multiple_of": None} | changes
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(**arguments(folder, ranks, **keys)),
        train_dataset=data,
        eval_dataset=data.select(range(0, 20, 5)),  # of one length, as batches' means are averaged
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def run(trainer, checkpoint=None):
    """Trains and saves, and returns the logged losses and gradient norms."""
    trainer.train(checkpoint)
    trainer.save_model()
    logs, keys = trainer.state.log_history, ("loss", "grad_norm", "eval_loss", "aux_loss")
    return {key: torch.tensor([log[key] for log in logs if key in log]) for key in keys}


def saved(folder):
    """The final weights, and the optimizer's last state."""
    (weights,) = Path(folder).glob("*.safetensors")
    return [load_file(weights), torch.load(Path(folder, "checkpoint-3/optimizer.pt"))["state"]]


@pytest.mark.slow
@pytest.mark.parametrize("make", [full_trainer, lora_trainer])
def test_one_process_trains_and_resumes(make):
    save_with_tokenizer(family="qwen2_moe")
    keys = {"router_aux_loss_coef": 0.1} if make is lora_trainer else {}
    want = run(make(plain_model(), "theirs", **keys))
    close(run(make(mt.from_pretrained("start"), "ours", **keys)), want, 1e-4)
    close(saved("ours"), saved("theirs"), 1e-3)
    run(make(mt.from_pretrained("start"), "resumed", **keys), "ours/checkpoint-1")
    same(saved("resumed"), saved("ours"))


def on_mesh(make, eps):
    """Trains on the first mesh, and resumes from its first checkpoint on each of the others."""
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
    logs = []
    for number, ep in enumerate(eps):
        mesh = mt.Mesh(ep, timeout=60)
        trainer = make(mt.from_pretrained("start", mesh), f"run{number}", size)
        if ep > 1 and not number:
            with pytest.raises(NotImplementedError, match="parallelize_trainer"):
                trainer.train()
            with pytest.raises(ValueError, match=f"over {size} processes, but the mesh has 1"):
                mt.parallelize_trainer(trainer, None)
            trainer = make(mt.from_pretrained("start", mesh), "run0", size)
        mt.parallelize_trainer(trainer, mesh)
        logs.append(run(trainer, "run0/checkpoint-1" if number else None))
    return logs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "ranks", "eps"), [(full_trainer, 2, [2, 2]), (lora_trainer, 4, [2, 4])]
)
def test_a_mesh_gives_the_checkpoints_of_one_process(make, ranks, eps):
    save_with_tokenizer()
    want = run(make(plain_model(), "theirs"))
    for logs in on_ranks(ranks, on_mesh, make, eps):
        close(logs, [want] * len(eps), 1e-4)
    run(make(mt.from_pretrained("start"), "alone"), "run0/checkpoint-2")
    for folder in ("run0", "run1", "alone"):
        close(saved(folder), saved("theirs"), 1e-3)


def test_load_state_dict_takes_a_checkpoints_files_one_by_one():
    want = load_model(save_model(save={"max_shard_size": "20KB"})).float().state_dict()
    model = mt.from_pretrained("start")
    for parameter in model.parameters():
        parameter.data.zero_()
    files = [load_file(path) for path in Path("start").glob("*.safetensors")]
    for file in files:
        assert not model.load_state_dict(file, strict=False).unexpected_keys
    same(model.state_dict(), want)

    whole = {name: tensor for file in files for name, tensor in file.items()}
    name = "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    with pytest.raises(RuntimeError, match=f"{name} has the shape"):
        model.load_state_dict(whole | {name: whole[name].T})
    del whole[name]
    with pytest.raises(RuntimeError, match=f"Missing key.*{name}"):
        model.load_state_dict(whole)


def test_only_a_trainer_is_parallelized():
    with pytest.raises(TypeError, match="the trainer is a MoE; pass a Trainer"):
        mt.parallelize_trainer(mt.MoE(6, 5, 4), None)
