"""Tests the C trainer as Python runs it: under torchrun, and as moiety.Trainer."""

import copy
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import moiety
import pytest
import torch.distributed as dist
from launch import (
    ENDLESS,
    assert_resumes_to_same_bits,
    error_message_of,
    finish,
    launch,
    logged_steps,
    started,
    train_on,
    wait_until,
)
from support import RELEASE, checkpoints, metrics, results, train, write_run
from torch_ranks import on_ranks, torchrun

RUN = {"train.steps": 6, "train.global_batch": 7, "data.valid": "ids.npy", "optimizer.ema": 0.9}


def uninterrupted_results(settings=RUN):
    train(settings, "output.dir=uninterrupted", program=RELEASE)
    return results("uninterrupted")


@pytest.mark.slow
def test_a_run_begun_under_torchrun_ends_under_mpiexec():
    want = uninterrupted_results()
    layout = ["parallel.ep=2", "parallel.pp=2", "train.stop_at=3"]
    done = launch(None, *torchrun(4), "-m", "moiety", "train", "run.yaml", *layout)
    assert done.stdout.count("step 3") == 1
    assert "4 ranks" in done.stderr
    train_on(3, RUN)
    assert results() == want


def command_on_a_rank(*arguments):
    from moiety.__main__ import main

    size, log = dist.get_world_size(), f"stderr{dist.get_rank()}"
    os.environ.update(RANK="", WORLD_SIZE=str(size), MASTER_ADDR="", MASTER_PORT="")
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    sys.argv[1:] = arguments
    return main(), Path(log).read_text()


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(3, "ep=3 zero=3"), (4, "ep=1 pp=2 zero=2 recompute=true"), (2, "ep=1 zero=0")],
)
@pytest.mark.slow
def test_layouts_over_torch_distributed(ranks, layout):
    want = uninterrupted_results()
    arguments = ["train", "run.yaml", *(f"parallel.{each}" for each in layout.split())]
    for stop in (2, 0):
        outcomes = on_ranks(ranks, command_on_a_rank, *arguments, f"train.stop_at={stop}")
        assert [status for status, _ in outcomes] == [0] * ranks, outcomes
    assert results() == want


def test_bad_input_is_reported_once():
    outcomes = on_ranks(2, command_on_a_rank, "train", write_run(), "parallel.pp=3")
    assert [status for status, _ in outcomes] == [2, 2]
    assert ["moiety: error:" in stderr for _, stderr in outcomes] == [True, False]


@pytest.mark.slow
def test_sigterm_under_torchrun_saves_a_checkpoint():
    with started(None, *torchrun(2), "-m", "moiety", "train", write_run(ENDLESS)) as job:
        wait_until(lambda: logged_steps() > 1)
        job.send_signal(signal.SIGTERM)
        assert "stopped by SIGTERM" in finish(job, None).stderr
    assert checkpoints()[-1] == f"step-{logged_steps():06}"
    assert_resumes_to_same_bits()


def test_the_other_commands_and_their_exit_status():
    python = [sys.executable, "-m", "moiety"]
    assert f"moiety {moiety.__version__}\n" in launch(None, *python, "--version").stdout
    assert "gone" in error_message_of(launch(None, *python, "inspect", "gone", status=2))
    assert "python -m moiety import" in launch(None, RELEASE, "import", "a", status=2).stderr


def finish_run(trainer):
    with trainer:
        while not trainer.done:
            trainer.step()


def test_steps_from_python(caplog):
    want = uninterrupted_results()
    with moiety.Trainer("run.yaml") as trainer:
        assert [trainer.step(), trainer.step()] == metrics()
        assert trainer.save() == Path("out/step-000002").absolute()
    with pytest.raises(RuntimeError, match="closed"):
        trainer.step()
    with pytest.raises(ValueError, match=r"optimizer\.lr"):
        moiety.Trainer("run.yaml", "optimizer.lr=1")
    trainer = moiety.Trainer(Path("run.yaml"))
    assert trainer.steps_taken == 2
    assert f"resuming from {Path('out/step-000002').absolute()}" in caplog.text
    finish_run(trainer)
    assert results() == want
    with pytest.raises(ValueError, match="last step"):
        trainer.step()
    with pytest.raises(ValueError, match="did you mean"):
        moiety.Trainer("run.yaml", "train.stepz=1")


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_pickled_trainer_resumes_from_its_step(steps):
    want = uninterrupted_results()
    with moiety.Trainer("run.yaml", "output.save_every=2", "train.eval_every=0") as trainer:
        for _ in range(steps):
            trainer.step()
        stored = pickle.dumps(trainer)
    Path("run.yaml").unlink()
    trainer = copy.deepcopy(pickle.loads(stored))
    assert trainer.steps_taken == steps
    finish_run(trainer)
    assert results() == want


def test_a_copy_does_not_write_to_the_original_output_folder(caplog):
    files, log = uninterrupted_results()
    trainer = moiety.Trainer("run.yaml")
    trainer.step()
    concurrent, late = copy.deepcopy(trainer), copy.deepcopy(trainer)
    finish_run(concurrent)
    finish_run(trainer)
    finish_run(late)
    assert results() == (files, log)
    assert results("out-copy-1") == results("out-copy-2") == (files, log[1:])
    assert "out-copy-2" in caplog.text


def test_a_copy_that_is_ahead_does_not_take_another_runs_folder():
    with moiety.Trainer(write_run()) as trainer:
        trainer.step(), trainer.step()
        clone = copy.deepcopy(trainer)
    train(None, "train.steps=1", "train.seed=5", program=RELEASE)
    before = results()
    with pytest.raises(ValueError, match=r"train\.seed"):
        clone.step()
    assert results() == before


def step_on_ranks(stored):
    trainer = pickle.loads(stored) if stored else moiety.Trainer("run.yaml")
    _, line = trainer.step(), trainer.step()
    assert {**line, "tokens_per_s": 0} == {**metrics()[-1], "tokens_per_s": 0}  # on every rank
    with pytest.raises(RuntimeError, match=r"trainer.consolidate\(\d\)"):
        pickle.dumps(trainer)
    trainer.consolidate(1)
    return pickle.dumps(trainer) if dist.get_rank() == 1 else None


def test_a_trainer_moves_between_jobs():
    want = uninterrupted_results()
    stored = on_ranks(3, step_on_ranks, on_ranks(2, step_on_ranks, None)[1])[1]
    finish_run(pickle.loads(stored))
    assert results() == want


def test_a_trainer_under_mpiexec():
    want = uninterrupted_results()
    script = "import moiety\nt = moiety.Trainer('run.yaml')\nwhile not t.done: t.step()"
    assert "2 ranks" in launch("mpich", "-n", 2, sys.executable, "-c", script).stderr
    assert results() == want


def test_the_output_folder_does_not_follow_the_working_directory(monkeypatch):
    with moiety.Trainer(write_run()) as trainer:
        trainer.step()
        Path("elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        trainer.save()
    assert (os.listdir(), checkpoints("../out")) == ([], ["step-000001"])


@pytest.mark.slow
def test_ranks_that_are_children_of_the_launcher():
    Path("rank.py").write_text("import moiety\nmoiety.Trainer('run.yaml', 'parallel.pp=2').save()")
    write_run()
    launch(None, *torchrun(2), "--run-path", "rank.py")
    assert checkpoints() == ["step-000000"]


def test_an_error_in_a_copy_names_the_original_run_file():
    with moiety.Trainer(write_run()) as trainer:
        clone = copy.deepcopy(trainer)
    os.remove("ids.npy")
    with pytest.raises(ValueError, match=r"^run\.yaml:4: data\.train: cannot open ids\.npy"):
        clone.step()


@pytest.mark.parametrize("caught_inside", [True, False])
def test_ctrl_c_leaves_the_finished_steps_to_be_saved(caught_inside):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT

    def train_until_ctrl_c(trainer):
        trainer.step()
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            trainer.step()

    settings = {**ENDLESS, "output.save_every": 0}
    with suppress(KeyboardInterrupt), moiety.Trainer(write_run(settings)) as trainer:
        with suppress(*[KeyboardInterrupt] * caught_inside):
            train_until_ctrl_c(trainer)
        trainer.save()
    assert checkpoints() == [f"step-{logged_steps():06}"]
    assert_resumes_to_same_bits(settings)
