import numpy as np
import pytest

from service.state.store import Store, sha256_of


@pytest.mark.parametrize(("kept_bits", "is_packed"), [(0xFFFF0000, True), (0xFFFFFFFF, False)])
def test_half_precision_weights_take_half_the_room_and_come_back_unchanged(
    new_settings, tmp_path, kept_bits, is_packed
):
    store, path = Store(new_settings()), tmp_path / "model.pt2"
    store.create()
    (np.random.default_rng(0).standard_normal(9_000_000, np.float32).view(np.uint32) & kept_bits).tofile(path)
    store.put(path, checksum := sha256_of(path))
    store.get(checksum, tmp_path / "again")

    assert sha256_of(tmp_path / "again") == checksum
    assert (store._fs.du(store._root) < 0.52 * path.stat().st_size) == is_packed
    store.remove(checksum)
    assert store._fs.du(store._root) == 0
