"""Watch mode beside the real writers of checkpoints."""

import time

import numpy as np
import pytest
import zarr
from support import cast, contents, layers, random, stored
from watcher import Watching, wait_until
from writers import WRITERS


def version(number):
    return layers(3, (300, 300)) | {"w1": random(100 + number, 300, 300)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "writer", ["torch", "torch legacy", "torch sharded", "npz compressed", "zarr 2", "zarr 3"]
)
def test_it_ends_on_the_last_save(tmp_path, out, writer):
    WRITERS[writer](source := tmp_path / "m", version(0))
    with Watching(source, "-o", out, "--dtype", "f16", "--quiet-period", "0.02") as watcher:
        watcher.report()
        for number in range(1, 9):
            WRITERS[writer](source, version(number))
            time.sleep(number % 3 * 0.05)
        wait_until(lambda: stored(out) == cast(version(8), np.float16))
        assert watcher.process.poll() is None


def test_a_marker_holds_back_a_store_that_is_filling_up(tmp_path, out):
    source, marker = tmp_path / "w.zarr", tmp_path / "done"
    array = zarr.create_array(source, data=random(0, 40), chunks=(10,))
    marker.touch()
    with Watching(source, "-o", out, "--ready", marker, "--quiet-period", "0.1") as watcher:
        watcher.report()
        for part, values in ((slice(10), 0), (slice(10, 20), 5)):  # the first deletes a chunk
            array[part] = values
            watcher.message("waiting for")
            watcher.assert_no_build(0.5)
            marker.touch()
            watcher.report()
            assert stored(out) == contents({"w": array[...]})
