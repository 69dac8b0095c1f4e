"""Tests `moiety plan`. `make bench-ranks` compares its memory estimates with measured peaks."""

import json
import resource

import pytest
import reference
import torch
from launch import train_on
from mpi_counts import bytes_by_peer, calls_and_bytes
from support import ODD_MODEL, RELEASE, metrics, moiety, refused, tensors, train, write_run
from sweeps import sweep

# transformers' defaults are Mixtral-8x7B.
MIXTRAL = {
    "model.config": {"model_type": "mixtral", "vocab_size": 32000},
    "data.train": "absent.npy",
    "data.seq_len": 4096,
    "train.global_batch": 160,
    "train.micro_batch": 1,
}
MIXTRAL_PARAMETERS = 46_702_792_704


def plan(settings, *arguments, **options):
    return json.loads(moiety("plan", write_run(settings), "--json", *arguments, **options).stdout)


def find(layouts, **wanted):
    wanted = {"recompute": False, **wanted}
    (found,) = (layout for layout in layouts if wanted.items() <= layout.items())
    return found


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (200 << 20, 200 << 20))


def test_mixtral_on_80_ranks_needs_neither_memory_nor_data():
    found = plan(MIXTRAL, "--ranks=80", program=RELEASE, preexec_fn=limit_memory)["layouts"]
    meshes = {(ep, pp) for ep in range(1, 9) for pp in range(1, 33) if 80 % (ep * pp) == 0}
    assert {(layout["ep"], layout["pp"]) for layout in found} == meshes
    assert len(found) == 8 * len(meshes)

    unsharded, sharded = (find(found, ep=1, pp=1, zero=zero) for zero in (0, 1))
    alone = plan(MIXTRAL, "--ranks=1", "--tflops=1", program=RELEASE)["layouts"][0]
    assert alone["weights"] == 4 * MIXTRAL_PARAMETERS
    # Each of the 66 buckets is padded to 80 equal shards of whole blocks.
    assert 0 <= unsharded["weights"] - alone["weights"] < 66 * 80 * 1024 * 4
    assert unsharded["optimizer"] == 2 * unsharded["weights"]
    assert sharded["optimizer"] == pytest.approx(unsharded["optimizer"] / 80, rel=1e-3)
    assert unsharded["worst_routing"] == unsharded["bubble"] == 0

    parallel = find(found, ep=8, pp=2, zero=1)
    assert parallel["bubble"] == pytest.approx(1 / 5)
    assert 0 < parallel["worst_routing"] < parallel["activations"] / 4
    recomputed = find(found, ep=8, pp=2, zero=1, recompute=True)
    assert recomputed["activations"] < parallel["activations"] / 4
    assert recomputed["time"] > parallel["time"]


def test_the_recommendation_is_the_fastest_that_fits():
    result = plan(MIXTRAL, "--ranks=80", "--memory=40GiB", program=RELEASE)
    safe = [row for row in result["layouts"] if row["memory"] + row["worst_routing"] <= 40 << 30]
    assert 0 < len(safe) < len(result["layouts"])
    assert result["recommended"] in safe
    assert result["recommended"]["time"] == min(layout["time"] for layout in safe)
    assert plan(MIXTRAL, "--ranks=8", "--memory=1G", program=RELEASE)["recommended"] is None


def test_the_recommended_overrides_are_accepted_by_train():
    table = moiety("plan", write_run(), "--ranks", 4, "--memory", "1GB").stdout
    assert table.count("<-") == 1
    (advice,) = (line for line in table.splitlines() if line.startswith("Recommended"))
    train_on(4, {}, *advice.split(": ")[1].split(), program=RELEASE)
    assert "No layout fits" in moiety("plan", "run.yaml", "--ranks=4", "--memory=1MB").stdout


# Every token goes to every expert, so that routing is as balanced as the plan assumes.
BALANCED = {"num_local_experts": 4, "num_experts_per_tok": 4, "tie_word_embeddings": True}


def assert_traffic_is_as_planned(settings, layout):
    settings = {**settings, "train.global_batch": 16}
    planned = find(plan(settings, "--ranks=4")["layouts"], **layout)["sent"]
    assert planned == pytest.approx(calls_and_bytes(4, settings, layout)[1], rel=0.03)


@pytest.mark.parametrize(
    "layout",
    [
        {"ep": 4, "pp": 1, "zero": 1, "recompute": True},
        {"ep": 1, "pp": 2, "zero": 2, "recompute": False},
        {"ep": 2, "pp": 1, "zero": 3, "recompute": False},
    ],
    ids=str,
)
def test_traffic_agrees_with_what_mpi_counts(layout):
    assert_traffic_is_as_planned({"model.config": {**ODD_MODEL, **BALANCED}}, layout)


@sweep("pp", [1, 2], quick=[2])
def test_traffic_agrees_with_the_bytes_that_mpi_moves(pp):
    settings = {"model.config": {**ODD_MODEL, **BALANCED}, "train.global_batch": 16}
    layout = {"ep": 3 - pp, "pp": pp, "zero": 0}
    planned = find(plan(settings, "--ranks=4", "--ranks-per-node=2")["layouts"], **layout)
    sent = bytes_by_peer(4, settings, layout)
    assert planned["sent"] == pytest.approx(sent.sum(axis=1).max(), rel=0.03)
    if pp == 2:  # Only the pipeline's messages and the tied embedding's gradient cross.
        assert planned["network"] == pytest.approx(sent[:2, 2:].sum(), rel=0.03)


def test_idle_ranks_send_no_activations():
    def network(global_batch):
        settings = {"train.global_batch": global_batch, "train.micro_batch": 2}
        layouts = plan(settings, "--ranks=8", "--ranks-per-node=4")["layouts"]
        return find(layouts, ep=1, pp=2, zero=1)["network"]

    assert network(8) == 4 * network(2) > 0


def test_the_rows_that_cross_the_network_are_as_planned():
    """A token's rows go to their experts one by one. However uneven the routing is, the two nodes'
    tokens route alike, so half of all rows cross."""
    model = {**ODD_MODEL, "num_local_experts": 8}
    settings = {"model.config": model, "model.freeze": ["*proj*", "*moe*", "*head*", "*embed*"]}
    settings |= {"train.global_batch": 64, "data.seq_len": 100}
    layout = {"ep": 4, "pp": 1, "zero": 0, "recompute": True}
    planned = find(plan(settings, "--ranks=4", "--ranks-per-node=2")["layouts"], **layout)
    sent = bytes_by_peer(4, settings, layout)
    crossing = sent[:2, 2:].sum() + sent[2:, :2].sum()
    assert planned["network_total"] == pytest.approx(crossing, rel=0.03)


def test_rows_travel_in_bf16_in_that_precision():
    settings = {"model.config": {**ODD_MODEL, **BALANCED}, "train.precision": "bf16"}
    settings["data.seq_len"] = 100  # so that most of the traffic is rows
    assert_traffic_is_as_planned(settings, {"ep": 4, "pp": 1, "zero": 1, "recompute": False})


def test_zero_3_all_gathers_frozen_weights_in_bf16():
    reference.save_model(dtype=torch.bfloat16, intermediate_size=200, **BALANCED)
    settings = {
        "model.config": None,
        "model.from": "start",
        "model.freeze": ["*experts*", "*embed*"],
    }
    assert_traffic_is_as_planned(settings, {"ep": 1, "pp": 1, "zero": 3, "recompute": False})


SMALL_MIXTRAL = {**MIXTRAL, "data.seq_len": 64, "train.global_batch": 12}
SMALL_MIXTRAL["model.config"] = {**ODD_MODEL, "num_local_experts": 12, "num_hidden_layers": 4}


def on_nodes(ranks_per_node, *arguments, ranks=12, tflops=1):
    options = [f"--ranks={ranks}", f"--ranks-per-node={ranks_per_node}", f"--tflops={tflops}"]
    return plan(SMALL_MIXTRAL, *options, *arguments, program=RELEASE)["layouts"]


def test_only_bytes_that_leave_a_node_cross_the_network():
    plans = {size: on_nodes(size) for size in (1, 4, 5, 12, 100)}
    assert {row["network_total"] for row in plans[12] + plans[100]} == {0}
    assert all(row["network"] == pytest.approx(row["sent"], abs=1) for row in plans[1])

    # A ring leaves each node once.
    for size, nodes in ((4, 3), (5, 3)):
        ring = find(plans[size], ep=1, pp=1, zero=1)
        assert ring["network"] == ring["sent"]
        assert ring["network_total"] == pytest.approx(nodes * ring["sent"], abs=2)

    # Within a stage nothing crosses. The middle node's four ranks send to both neighbours.
    stream = 3 * 64 * 38 * 4
    pipeline = find(plans[4], ep=4, pp=3, zero=3)
    assert (pipeline["network"], pipeline["network_total"]) == (8 * stream, 16 * stream)


def test_each_bandwidth_slows_only_its_own_traffic():
    def seconds(intra, inter, **layout):
        rates = [f"--intra-node-bandwidth={intra}", f"--inter-node-bandwidth={inter}"]
        return find(on_nodes(4, *rates, tflops=1e6), **layout)

    # The arithmetic takes no time, so the step is the time of the ring's slowest link.
    ring = {"ep": 1, "pp": 1, "zero": 1}
    for intra, inter, slowest in (("1GB/s", "8Mbit/s", 1e6), ("2 MBps", "1Gbps", 2e6)):
        row = seconds(intra, inter, **ring)
        assert row["step_seconds"] == pytest.approx(row["sent"] / slowest, rel=1e-3)
        assert row["waiting"] == pytest.approx(1, abs=1e-3)


def test_traffic_is_hidden_behind_the_passes_that_it_overlaps():
    """With 8 micro-batches, ZeRO-1 has only one forward and one backward pass to overlap."""
    batch = "train.global_batch=96"
    alone = find(on_nodes(1, batch, "--inter-node-bandwidth=1PB/s"), ep=1, pp=1, zero=1)
    for zero, least, most in ((1, 0.1, 0.25), (3, 0.55, 0.8)):
        sent = find(on_nodes(1, batch), ep=1, pp=1, zero=zero)["sent"]
        traffic = alone["step_seconds"] / 2
        row = find(
            on_nodes(1, batch, f"--inter-node-bandwidth={sent / traffic}B/s"), ep=1, pp=1, zero=zero
        )
        assert least < 1 - (row["step_seconds"] - alone["step_seconds"]) / traffic < most


def test_the_nodes_have_defaults_for_each_device_which_the_table_states():
    def cluster(*arguments):
        return plan(SMALL_MIXTRAL, "--ranks=12", "--tflops=2", *arguments)["cluster"]

    assert cluster() == {
        "nodes": 1,
        "ranks_per_node": 12,
        "intra_node_bandwidth": 10e9,
        "inter_node_bandwidth": 25e9 / 8,
        "flops": 2e12,
    }
    assert cluster("train.device=cuda").items() >= {"nodes": 2, "ranks_per_node": 8}.items()
    options = ["plan", "run.yaml", "--ranks=12", "--tflops=2", "--inter-node-bandwidth=400Gb/s"]
    done = moiety(*options)
    assert "network" not in done.stdout
    assert "bandwidth is unused" in done.stderr
    table = moiety(*options, "--ranks-per-node=6").stdout
    assert "network" in table.splitlines()[0]
    assert "2 nodes of up to 6 ranks with 50 GB/s" in table


def test_one_process_is_planned_for_the_memory_that_is_free():
    result = plan({})
    assert (result["ranks"], len(result["layouts"]), result["advice"]) == (1, 8, None)
    assert not result["recommended"]["recompute"]
    assert plan(MIXTRAL, program=RELEASE, preexec_fn=limit_memory)["recommended"] is None


def test_the_hours_are_those_of_the_runs_steps():
    def steps(settings):
        best = plan(settings)["recommended"]
        assert best["step_seconds"] > 0
        return best["hours"] and round(best["hours"] * 3600 / best["step_seconds"])

    by_epochs = {"train.steps": None, "train.epochs": 3}
    assert steps({"train.steps": 77}) == steps({"train.steps": 77, "data.train": "no.npy"}) == 77
    train(by_epochs, program=RELEASE)
    assert steps(by_epochs) == len(metrics())
    assert steps(by_epochs | {"data.train": "no.npy"}) is None
    assert "the data was not read" in moiety("plan", "run.yaml").stderr
    assert "minutes" in moiety("plan", write_run()).stdout


def test_lora_and_quantizing_are_planned():
    sizes = {"hidden_size": 128, "intermediate_size": 1024}
    reference.save_model(dtype=torch.bfloat16, **sizes)
    settings = {"model.config": None, "model.from": "start", "lora.rank": 8}
    none, q8_0, nf4 = (
        find(plan(settings | {"model.quantize": kind})["layouts"], zero=0)
        for kind in ("none", "q8_0", "nf4")
    )
    experts = 2 * 5 * 3 * 128 * 1024
    assert none["weights"] - q8_0["weights"] == experts * (2 - 34 / 32)
    assert none["weights"] - nf4["weights"] == experts * (2 - 36 / 64)
    train(settings, program=RELEASE)
    trainable = sum(t.numel() for t in tensors(stem="optimizer/exp_avg").values())
    assert none["optimizer"] == pytest.approx(8 * trainable, rel=0.05)
    settings |= {"model.quantize": "nf4", "model.from": "balanced"}
    reference.save_model("balanced", torch.bfloat16, **sizes, **BALANCED)
    assert_traffic_is_as_planned(settings, {"ep": 1, "pp": 1, "zero": 3, "recompute": False})


def advised(text):
    """Returns the lists of overrides in a message."""
    return [line.split("#")[0].split() for line in text.splitlines() if "# needs" in line]


# Each case has the changes to a run of 27M parameters, the MiB it may take, and the advised keys.
TOO_BIG = {
    "LoRA": ({"model.freeze": ["*norm*"]}, 200, [{"lora.rank", "model.freeze"}]),
    "activations": (
        {"lora.rank": 4, "train.micro_batch": 16, "data.seq_len": 100},
        260,
        [{"train.micro_batch"}, {"parallel.recompute"}],
    ),
    "quantizing": ({"lora.rank": 1}, 75, [{"model.quantize"}]),
}


@sweep("case", TOO_BIG, quick=["LoRA"])
def test_the_advised_overrides_make_a_run_fit(case):
    changes, limit, keys = TOO_BIG[case]
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 7}
    reference.save_model(dtype=torch.bfloat16, **sizes)
    settings = {"model.config": None, "model.from": "start", "train.steps": 1, **changes}
    settings |= {"train.global_batch": 16, "parallel.threads": 1}

    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (limit << 20, limit << 20))

    options = {"program": RELEASE, "preexec_fn": limited}
    lines = advised(train(settings, status=2, **options).stderr)
    assert [{override.split("=")[0] for override in line} for line in lines] == keys
    for number, line in enumerate(lines):
        train(settings, *line, f"output.dir=out{number}", **options)


def test_plan_advises_overrides_that_fit_on_several_ranks():
    reference.save_model(dtype=torch.bfloat16, hidden_size=256, intermediate_size=1024)
    settings = {"model.config": None, "model.from": "start"}
    options = ["--ranks=2", "--memory=45MB"]
    lines = advised(plan(settings, *options)["advice"])
    assert lines == advised(moiety("plan", "run.yaml", *options).stdout) != []
    for line in lines:
        assert plan(settings, *line, *options)["recommended"]
    train_on(2, settings, *lines[0], program=RELEASE)


def test_bad_usage():
    refused("plan", write_run(), "--ranks=0", saying=["--ranks"])
    refused("plan", "run.yaml", "--ranks=2", "--memory=lots", saying=["'lots'", "80GB"])
    refused("plan", "run.yaml", "--ranks-per-node=2", saying=["add --ranks"])
    for flag, value in (("intra", "50GB"), ("inter", "0B/s"), ("inter", "b/s")):
        option = f"--{flag}-node-bandwidth"
        refused("plan", "run.yaml", "--ranks=2", option, value, saying=[option, "400Gbit/s"])


def test_plan_reports_the_defaults_that_it_assumes():
    done = moiety("plan", write_run({"model.config": {"model_type": "mixtral"}}), "--ranks=1")
    assert "vocab_size; taking 256" in done.stderr
