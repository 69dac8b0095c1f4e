"""Tests training and evaluating image classifiers with the command."""

import gzip
import itertools
import json
import struct
from pathlib import Path

import moiety.torch as mt
import numpy as np
import pytest
import torch
from compare import close, doubles
from launch import MPIS, train_on
from plain_stack import EXPERTS, encoder, plain_classifier, with_dropout
from support import (
    RELEASE,
    ROOT,
    SANITIZED,
    metrics,
    moiety,
    refused,
    results,
    tensors,
    train,
    write_run,
)
from sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:the patches do not fill")

COUNT, CLASSES = 23, 7
MEAN, STD = [0.4, 0.6], 0.3
PATCHES = {
    "patch_embedding_config": {"in_channels": 2, "kernel_size": 4, "stride": 3, "padding": 1}
}
LEARNED_POSITIONS = {"name": "learnable", "seq_len": 12}
ROTARY = {"use_rotary_embeddings": True}


def first_encoder(style, positions=None, **keys):
    """Returns the config of an encoder that has the patch embedding."""
    return encoder(
        style, **PATCHES, **keys, **({"position_encoding_config": positions} if positions else {})
    )


STACKS = {
    "class token": [
        first_encoder("pre", {**LEARNED_POSITIONS, "add_class_token": True}, feed=EXPERTS),
        encoder(layers=1),
    ],
    "mean": [
        first_encoder("post", {"name": "sine"}, heads=ROTARY, attention={"name": "local"}),
        encoder("pre", layers=1, heads={**ROTARY, "num_heads": 1}, feed=EXPERTS),
    ],
    "deepnorm": [
        first_encoder("deepnorm", LEARNED_POSITIONS, layers=3, feed={**EXPERTS, "gate": "top_1"})
    ],
    "reversible": [
        first_encoder(
            "pre", {**LEARNED_POSITIONS, "add_class_token": True}, reversible=True, feed=EXPERTS
        ),
        encoder("post", reversible=True, feed={**EXPERTS, "hidden_layer_multiplier": 1}),
    ],
    "reversible mean": [
        first_encoder("post", layers=3, reversible=True, heads=ROTARY, feed=EXPERTS)
    ],
}
RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(COUNT, 2, 9, 13), dtype=np.uint8)
LABELS = np.arange(COUNT) * 3 % CLASSES


def write_idx(path, array):
    kinds = {"uint8": 0x08, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}
    header = struct.pack(f">HBB{array.ndim}I", 0, kinds[array.dtype.name], array.ndim, *array.shape)
    data = header + array.astype(array.dtype.newbyteorder(">")).tobytes()
    Path(path).write_bytes(gzip.compress(data) if path.endswith(".gz") else data)


def classifier_run(stack=STACKS["class token"], **more):
    """Writes the images and returns the run's settings. `data_valid=x` sets data.valid."""
    np.save("images.npy", PIXELS)
    np.save("labels.npy", LABELS)
    return {
        "model.stack": stack,
        "model.config": {"image_mean": MEAN, "image_std": STD},
        "data.train": "images.npy",
        "data.seq_len": None,
        **{key.replace("_", ".", 1): value for key, value in more.items()},
    }


def normalized(pixels):
    return (torch.from_numpy(pixels).double() / 255 - torch.tensor(MEAN)[:, None, None]) / STD


@pytest.mark.parametrize("name", STACKS)
def test_an_sgd_step_and_the_accuracy_match_float64(name):
    sgd = "optimizer={name: sgd, lr: 0.3, weight_decay: 0, clip: 0, schedule: constant}"
    run = classifier_run(STACKS[name], data_shuffle=False, router_balance_weight=0.5)
    train(run, sgd, "train.steps=2", "output.dir=start")  # This makes every bias nonzero.
    run = {**run, "model.from": "start", "model.stack": None, "data.valid": "images.npy"}
    train(run, sgd, "train.steps=1", "optimizer.lr=2")
    weights, labels = doubles(tensors("start/latest")), torch.from_numpy(LABELS)
    loss = hits = 0
    for batch in (slice(0, 2), slice(2, 4), slice(4, 5)):
        logits, balance = plain_classifier(STACKS[name], weights, normalized(PIXELS[batch]))
        part = torch.nn.functional.cross_entropy(logits, labels[batch], reduction="sum") / 5
        (part + 0.5 * balance * len(logits) / 5).backward()
        loss, hits = loss + part.item(), hits + (logits.argmax(1) == labels[batch]).sum().item()
    for key, value in tensors().items():
        close({key: (weights[key] - value) / 2}, {key: weights[key].grad}, 1e-4)

    logits, _ = plain_classifier(STACKS[name], doubles(tensors()), normalized(PIXELS))
    valid_loss = torch.nn.functional.cross_entropy(logits, labels).item()
    accuracy = (logits.argmax(1) == labels).double().mean().item()
    (line,) = metrics()
    got = [line[key] for key in ("loss", "accuracy", "valid_loss", "valid_accuracy")]
    assert got == pytest.approx([loss, hits / 5, valid_loss, accuracy], rel=1e-5)
    found = json.loads(moiety("eval", "out", "--data", "images.npy", "--json").stdout)
    assert found == pytest.approx(
        {"loss": valid_loss, "accuracy": accuracy, "images": COUNT}, rel=1e-5
    )
    close(mt.from_pretrained("out")(torch.from_numpy(PIXELS)), logits, 1e-4)


LAYOUTS = [
    (4, {"ep": 2, "pp": 2}),
    (3, {"ep": 3}),
    (4, {"ep": 2}),
    (3, {"pp": 3}),
    (5, {"ep": 5}),
    (2, {"ep": 1}),
]


@sweep(
    ("name", "variant"),
    itertools.product(STACKS, range(2)),
    quick=[("class token", 1), ("reversible", 0)],
)
def test_dropout_gives_the_same_bits_on_every_layout_and_across_resumes(name, variant):
    number = list(STACKS).index(name)
    run = classifier_run(
        [with_dropout(config) for config in STACKS[name]],
        model_freeze=["*patches*", "layers.0.*", "head.weight"] if variant and number % 2 else [],
        data_valid="images.npy",
        train_steps=None,
        train_epochs=2,
        train_global_batch=9,
        train_eval_every=2,
        optimizer_ema=0.5,
        router_capacity_factor=variant,
        router_noise=variant,
    )
    train(
        run,
        "output.dir=single",
        "parallel.threads=1",
        program=RELEASE,
        env={"MOIETY_ISA": "portable"},
    )
    for job, stop in enumerate([2, 4, 0]):
        ranks, layout = LAYOUTS[(number + 3 * variant + job) % 6]
        layout = {
            **layout,
            "zero": (number + variant + job) % 4,
            "recompute": (job + variant) % 2 == 1,
        }
        overrides = [f"parallel={json.dumps(layout)}", f"train.stop_at={stop}"]
        program = SANITIZED if job == variant else RELEASE
        train_on(ranks, run, *overrides, mpi=MPIS[job % 2], program=program)
    assert len(metrics()) == 6
    assert "ema_valid_accuracy" in metrics()[-1]
    assert results() == results("single")


@pytest.mark.parametrize(
    "key",
    [
        "multi_head_config.attention.dropout",
        "0.multi_head_config.residual_dropout",
        "0.feedforward_config.dropout",
        "1.feedforward_config.dropout",
    ],
)
def test_dropout_masks_are_new_in_each_step_and_absent_from_validation(key):
    run = classifier_run(
        data_valid="images.npy", data_shuffle=False, train_global_batch=COUNT, optimizer_lr=0
    )
    train(run, "output.dir=without", program=RELEASE)
    train(run, f"model.stack.{key}=0.5", program=RELEASE)
    assert len({line["loss"] for line in metrics("without")}) == 1
    assert len({line["loss"] for line in metrics() + metrics("without")}) == 4
    assert metrics()[-1]["valid_loss"] == metrics("without")[-1]["valid_loss"]


def test_every_way_of_storing_images_gives_the_same_run():
    run = classifier_run()
    train(run, "output.dir=npy", program=RELEASE)
    write_idx("a-images-idx4-ubyte.gz", PIXELS)
    write_idx("a-labels-idx1-ubyte.gz", LABELS.astype(np.uint8))
    write_idx("x", PIXELS.astype(np.float32) / 255)
    write_idx("y", LABELS.astype(np.int16))
    for part, rows in enumerate([slice(0, 9), slice(9, 9), slice(9, None)]):
        np.save(f"images{part}.npy", PIXELS[rows].transpose(0, 2, 3, 1).copy())
        np.save(f"labels{part}.npy", LABELS[rows, None].astype(">u4"))
    np.save("doubles.npy", PIXELS / 255)
    Path("doubles.npy.gz").write_bytes(gzip.compress(Path("doubles.npy").read_bytes()))
    for number, data in enumerate(
        [
            "{train: a-images-idx4-ubyte.gz}",
            "{train: x, train_labels: [y]}",
            "{train: 'images?.npy'}",
            "{train: doubles.npy.gz, train_labels: labels.npy}",
        ]
    ):
        train(run, f"data={data}", f"output.dir=out{number}")
        assert results(f"out{number}") == results("npy"), data


def test_a_stack_without_a_patch_embedding_gets_the_default_one():
    np.save("grey-images.npy", PIXELS[:, 0])
    np.save("grey-labels.npy", LABELS)
    Path("stack.yaml").write_text(json.dumps({"z": encoder(), "a": encoder("post")}))
    run = classifier_run("stack.yaml", model_config={"patch_size": 4}, data_train="grey-images.npy")
    notes = train(run).stderr
    assert "image_size; taking [9, 13]" in notes
    assert "last 1 rows and 1 columns" in notes
    config = json.loads(Path("out/latest/config.json").read_text())
    assert config["stack"] == [encoder(), encoder("post")]
    assert (config["num_channels"], config["num_labels"]) == (1, CLASSES)
    assert tensors()["layers.0.patches.weight"].shape == (18, 1, 4, 4)
    assert metrics()[0]["tokens"] == 5 * 2 * 3


def test_random_init_has_the_variance_of_mt_stack():
    train(
        classifier_run([first_encoder("deepnorm", LEARNED_POSITIONS, dim=192, feed=EXPERTS)]),
        "train.steps=0",
        program=RELEASE,
    )
    theirs = mt.Stack.from_config("out/latest/config.json").state_dict()
    for name, value in tensors().items():
        for ours, part in zip(value.chunk(3), theirs[name].chunk(3), strict=True):
            if "bias" not in name:
                assert 0.7 < ours.square().mean() / part.square().mean() < 1.4, name


def test_inspect_convert_eval_and_plan_accept_a_classifier():
    run = classifier_run(STACKS["reversible"], optimizer_ema=0.9)
    assert "ema_valid_accuracy" in json.loads(train(run, "data.valid=images.npy", "--json").stdout)
    found = json.loads(moiety("inspect", "out", "--json").stdout)
    assert found["parameters"] == sum(value.numel() for value in tensors().values())
    assert found["num_labels"] == CLASSES
    moiety("convert", "out", "bf16-model", "--dtype", "bf16", "--weights-only")
    assert (
        "accuracy"
        in moiety("eval", "bf16-model", "--data", "images.npy", "--labels", "labels.npy").stdout
    )
    layouts = json.loads(moiety("plan", "run.yaml", "--ranks", 4, "--json").stdout)["layouts"]
    assert {layout["recompute"] for layout in layouts} == {True}
    refused("generate", "out", "--prompt", "a", saying=["classifies images"])
    refused("convert", "out", "more", "--experts", 4, "--top-k", 2, saying=["classifies images"])
    refused("eval", "out", "--data", "images.npy", "--seq-len", 3, saying=["--seq-len"])
    train(None, "output.dir=text", program=RELEASE)
    refused(
        "eval", "text", "--data", "ids.npy", "--labels", "labels.npy", saying=["language model"]
    )


def test_a_classifier_survives_a_round_trip_through_pytorch():
    train(classifier_run(), f"model.stack.1={json.dumps(encoder('post'))}", program=RELEASE)
    mt.save("saved", mt.from_pretrained("out"))
    assert len(mt.from_pretrained("saved").layers) == 4
    first, second = (moiety("eval", name, "--data", "images.npy") for name in ("out", "saved"))
    assert first.stdout == second.stdout


def test_a_changed_run_resumes_only_with_accept_changes():
    run = classifier_run()
    train(run, "train.stop_at=1", program=RELEASE)
    drop = "model.stack.1.feedforward_config.dropout=0.5"
    refused(
        "train", "run.yaml", drop, saying=["model.stack.1.feedforward_dropout", "--accept-changes"]
    )
    refused(
        "train", "run.yaml", "model.stack.1.num_layers=2", "--accept-changes", saying=["do not fit"]
    )
    np.save("labels.npy", LABELS[::-1])
    refused("train", "run.yaml", saying=["data.train was", "23 images"])
    moiety("train", "run.yaml", drop, "--accept-changes")
    assert len(metrics()) == 3


BAD_OVERRIDES = {
    "data.seq_len=5": ["data.seq_len", "13 tokens"],
    "data.tokenizer=bytes": ["data.tokenizer", "reads images"],
    "data.train=labels.npy": ["labels.npy", "no images"],
    "data.train=run.yaml": ["neither an IDX file"],
    "data.train=unnamed.npy": ["has no labels", "data.train_labels"],
    "data.valid=unnamed.npy": ["data.valid", "data.valid_labels"],
    "data.train_labels=short.npy": ["23 images", "22 labels"],
    "data.train_labels=huge.npy": ["huge.npy", "index 1"],
    "data.train_labels=images.npy": ["not a list of whole numbers"],
    "data.train_labels=[labels.npy, labels.npy]": ["one label file for each"],
    "data={train: wide.npy, train_labels: labels.npy}": ["wide.npy", "uint8"],
    "data={train: nan.npy, train_labels: labels.npy}": ["image 4", "not finite"],
    "data={train: fortran.npy, train_labels: labels.npy}": ["Fortran"],
    "data={train: cut.gz, train_labels: labels.npy}": ["cut.gz", "truncated"],
    "data={valid: small.npy, valid_labels: labels.npy}": ["8 x 13", "9 x 13"],
    "model.config.num_labels=3": ["label 3 at index 1", "num_labels"],
    "model.config.patch_size=3": ["patch_size", "patch_embedding_config"],
    "model.config.hidden_size=3": ["hidden_size is not a key"],
    "model.config.image_std=[1, 0]": ["image_std"],
    "model.config.model_type=llama": ["model.stack", "llama"],
    "model.stack=gone.yaml": ["model.stack", "gone.yaml"],
    "model.stack.2.num_layers=1": ["no stack 2"],
    "model.stack.multi_head_config.attention.casual=true": ["casual", "causal"],
    "model.stack.0.position_encoding_config.seq_len=9": ["seq_len is 9", "12 patches"],
    "model.stack.0.patch_embedding_config.in_channels=3": ["num_channels is 2"],
    "model.stack.1.position_encoding_config.name=sine": ["stack.1.position", "only the first"],
    "model.stack.1.feedforward_config={name: MixtureOfExperts, activation: relu, "
    "number_of_experts: 2}": ["number_of_experts"],
}


@pytest.mark.parametrize("override", BAD_OVERRIDES)
def test_bad_input_is_explained(override):
    with_nan = PIXELS / 255
    with_nan[4, 1, 2, 3] = np.nan
    arrays = {
        "unnamed": PIXELS,
        "short": LABELS[1:],
        "huge": LABELS << 40,
        "wide": PIXELS.astype(np.int64),
        "nan": with_nan,
        "fortran": np.asfortranarray(PIXELS),
        "small": PIXELS[:, :, 1:],
    }
    for name, array in arrays.items():
        np.save(name, array)
    Path("cut.gz").write_bytes(gzip.compress(Path("unnamed.npy").read_bytes()[:-1]))
    refused("train", write_run(classifier_run()), override, saying=BAD_OVERRIDES[override])
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist"
)
def test_the_example_starts_to_learn():
    short = ["train.steps=120", "optimizer.warmup=20", "optimizer.ema=0.9", "output.dir=out"]
    moiety("train", ROOT / "examples/fashion-mnist.yaml", *short, program=RELEASE)
    assert metrics()[-1]["ema_valid_accuracy"] > 0.75
