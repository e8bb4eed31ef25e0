import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gcomp.schedule import gpu
from gcomp.schedule.gpu import tuning
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.support.diagnostics import SpecError
from tests.gpu.convolutions import create_convolution

H100 = GpuTarget.parse("cuda:90")
CONV = create_convolution("p4", 10, 10)


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.setenv("GCOMP_TUNING_FILE", str(tmp_path / "new" / "user.json"))
    monkeypatch.setattr(tuning, "SHIPPED_TABLE", tmp_path / "shipped.json")
    return tuning.get_user_table(), tuning.SHIPPED_TABLE


def test_the_users_table_comes_before_the_shipped_one_and_that_before_the_model(tables):
    (user, shipped), configs = tables, gpu.list_candidates(CONV, H100)
    assert tuning.select_candidate(CONV, H100, configs) == configs[0]
    tuning.save_entry(shipped, CONV, H100, configs[1])
    assert tuning.select_candidate(CONV, H100, configs) == configs[1]
    tuning.save_entry(user, CONV, H100, configs[2])
    assert tuning.select_candidate(CONV, H100, configs) == configs[2]
    assert tuning.select_candidate(CONV, H100, configs[:2]) == configs[1], (
        "an entry can only name a candidate"
    )


def test_an_entry_holds_for_one_operation_chip_and_precision(tables):
    configs = gpu.list_candidates(CONV, H100)
    tuning.save_entry(tables[0], CONV, H100, configs[1])
    others = [
        GpuTarget.parse("cuda:80"),
        GpuTarget.parse("cuda:90", tf32=True),
        GpuTarget.parse("cuda:90", "float64"),
    ]
    assert {tuning.select_candidate(CONV, other, configs) for other in others} == {configs[0]}
    assert tuning.select_candidate(CONV.adjoint(), H100, configs) == configs[0]
    tuning.save_entry(tables[0], CONV, others[0], configs[2])
    assert len(json.loads(tables[0].read_text())) == 2
    assert {path.name for path in tables[0].parent.iterdir()} == {"user.json", "user.json.lock"}


def test_concurrent_writers_keep_each_others_entries(tables):
    """A lock on a file excludes other threads as it does other processes."""
    config, targets = (
        gpu.list_candidates(CONV, H100)[0],
        [GpuTarget.parse(f"cuda:{n}") for n in range(50, 90)],
    )
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda target: tuning.save_entry(tables[0], CONV, target, config), targets))
    assert len(tuning.read_table(tables[0])) == len(targets)


@pytest.mark.parametrize("content", [b'{"cut": ', b"[]", b"\xff"])
def test_a_corrupt_table_is_reported_and_not_overwritten(tables, content):
    tables[1].write_bytes(content)
    configs = gpu.list_candidates(CONV, H100)
    with pytest.raises(SpecError, match=r"shipped\.json: error"):
        tuning.select_candidate(CONV, H100, configs)
    with pytest.raises(SpecError, match=r"shipped\.json: error"):
        tuning.save_entry(tables[1], CONV, H100, configs[0])
    assert tables[1].read_bytes() == content
