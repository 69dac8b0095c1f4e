"""The Python package reads nothing outside a model's folder, and never blocks on a pipe."""

import json
import os
import shutil
from pathlib import Path

import moiety.torch as mt
import pytest
import torch

INDEX = Path("saved/model.safetensors.index.json")


@pytest.fixture
def model():
    model = torch.nn.Linear(2, 2)
    mt.save("saved", model)
    return model


def write_index(*names):
    """Moves the saved weights to "blob", and writes an index that lists these file names."""
    Path("saved/moiety.json").unlink()
    Path("saved/model.safetensors").rename("blob")
    INDEX.write_text(json.dumps({"weight_map": {str(n): name for n, name in enumerate(names)}}))


@pytest.mark.parametrize("name", ["../blob", "{}/blob", "..", "", "a" * 9999], ids=range(5))
def test_an_index_cannot_point_outside_its_folder(model, name):
    write_index(name.format(Path.cwd()))
    with pytest.raises(FileNotFoundError, match="not beside it"):
        mt.load("saved", model)


def test_shards_may_be_symlinks_but_may_not_repeat_a_tensor(model):
    write_index("a", "b")
    for name in "ab":
        Path("saved", name).symlink_to("../blob")
    with pytest.raises(ValueError, match="saved/b holds bias, as another shard does"):
        mt.load("saved", model)
    INDEX.write_text(json.dumps({"weight_map": {"bias": "a"}}))
    mt.load("saved", model)


def test_the_manifest_cannot_point_outside_its_folder(model):
    manifest = json.loads(Path("saved/moiety.json").read_text())
    shutil.copy("saved/state.pt", "outside")
    manifest["crc32"]["../outside"] = manifest["crc32"]["state.pt"]
    Path("saved/moiety.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"lists '\.\./outside'"):
        mt.load("saved", model)


def test_an_index_that_is_too_deep_or_too_large_is_refused(model):
    write_index()
    INDEX.write_text("[" * 1000000)
    with pytest.raises(ValueError, match=r"index\.json is damaged"):
        mt.load("saved", model)
    os.truncate(INDEX, 1 << 40)
    with pytest.raises(ValueError, match=r"index\.json is larger than the limit"):
        mt.load("saved", model)


@pytest.mark.parametrize("name", ["moiety.json", "state.pt", "model.safetensors"])
def test_a_pipe_in_place_of_a_file_is_refused(model, name):
    Path("saved/moiety.json").write_text(json.dumps({"format": 1, "crc32": {}}))
    Path("saved", name).unlink()
    os.mkfifo(Path("saved", name))
    with pytest.raises(ValueError, match=f"{name} is a folder, a pipe or a device"):
        mt.load("saved", model)
