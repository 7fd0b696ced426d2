"""The repaired interpreter against torch, in what a vendor's kernel may use and ours do not."""

from importlib.util import find_spec

import numpy as np
import pytest

from support import devices

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("triton")), reason="needs the extra cuda"
)


@pytest.fixture(scope="module")
def interpreted():
    with devices.own_process() as process:
        yield lambda *call: process.submit(devices.call_interpreted_kernels, *call).result()


def test_every_operation_gives_torchs_bits(interpreted):
    for name, (got, expected) in interpreted("results").items():
        np.testing.assert_array_equal(got, expected, err_msg=name)


def test_an_autotuned_kernel_adds_atomically_in_each_of_its_configurations(interpreted):
    totals, blocks = zip(*(interpreted("atomic_totals", 3 * each) for each in range(10, 20)), strict=True)
    assert list(totals) == [[each] * 3 for each in range(10, 20)]
    assert set(blocks) == {16, 32}
