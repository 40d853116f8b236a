import math
import tempfile
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.checkpoints import upload
from orchestrator.checkpoints.reader import Checkpoint
from orchestrator.checkpoints.upload import Slice, Snapshot, commit
from orchestrator.errors import DamagedError, InputError
from orchestrator.store.folder import Folder

SHAPES = {"a": (7, 9), "b": (1,), "c": (40,)}
TENSORS = {
    (group, name): np.random.default_rng(len(group)).random(math.prod(shape), np.float32)
    for group in ("weights", "exp_avg")
    for name, shape in SHAPES.items()
}


def save(url, cuts, tensors=TENSORS):
    """Each rank takes the same share of every tensor."""
    uploads = []
    for rank, (low, high) in enumerate(pairwise([0, *sorted(cuts), 1])):
        slices = [
            Slice(*key, SHAPES[key[1]], int(low * len(values)), int(high * len(values)))
            for key, values in tensors.items()
        ]
        with mock.patch.object(upload, "FILE_BYTES", 100):
            snapshot = Snapshot(slices)
        for index, offset, target in snapshot.targets():
            target[:] = tensors[slices[index][:2]][slices[index].start + offset :][: len(target)]
        uploads.append(snapshot.upload(Folder(url), str(rank)))
    commit(Folder(url), uploads, {"step": 1})
    return Checkpoint(Folder(url))


@given(st.lists(st.floats(0, 1), max_size=4), st.integers(0, 63), st.integers(0, 63))
def test_any_range_is_read_from_any_layout(cuts, one, other):
    with tempfile.TemporaryDirectory() as url:
        checkpoint, (start, stop) = save(url, cuts), sorted((one, other))
        assert checkpoint.shapes("weights") == SHAPES
        assert np.array_equal(checkpoint.read("weights", "a", start, stop), TENSORS["weights", "a"][start:stop])
        assert all(np.array_equal(checkpoint.read(*key), values) for key, values in TENSORS.items())


def test_the_files_are_plain_safetensors_and_weights_lie_apart(tmp_path):
    checkpoint = save(str(tmp_path), [0.5])
    for path in tmp_path.glob("*.safetensors"):
        groups = {name.partition("/")[0] for name in safetensors.numpy.load_file(path)}
        assert groups == ({"weights"} if path.name.startswith("weights") else {"exp_avg"})
    for path in tmp_path.glob("optimizer-*"):
        path.unlink()
    assert np.array_equal(checkpoint.read("weights", "c"), TENSORS["weights", "c"])


def test_a_manifest_that_is_still_json_but_changed_is_damaged(tmp_path):
    save(str(tmp_path), [])
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"step": 1', '"step": 3'))
    with pytest.raises(DamagedError, match=r"manifest\.json"):
        Checkpoint(Folder(str(tmp_path)))


def test_a_value_that_is_not_finite_never_reaches_a_checkpoint(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        save(str(tmp_path), [], TENSORS | {("exp_avg", "b"): np.array([np.inf], np.float32)})
    assert not (tmp_path / "manifest.json").exists()
