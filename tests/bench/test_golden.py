import copy
from pathlib import Path

import pytest

import sdgraph
from sdgraph.bench import comparison, golden

STAGE = {"backend": "fx", "seconds": 2.0, "operators": 100, "artifact_bytes": 5000}
RESULT = {"device": "cpu X", "model": "m", "shape": "64x64x1", "dtype": "float32", "backend": "fx"}
STORED = Path(__file__).parents[1] / "data" / "formats" / "golden-1.json"


def result(**changes):
    return [RESULT | {"stages": {"unet_step": STAGE | changes}}]


@pytest.mark.parametrize(
    "changes, found",
    [
        ({"seconds": 2.19, "operators": 99}, 0),
        ({"seconds": 2.21}, 1),
        ({"operators": 101, "artifact_bytes": 5001}, 2),
        ({"backend": "eager"}, 1),
    ],
)
def test_only_time_gets_slack(changes, found):
    assert len(golden.regressions(golden.read(STORED), result(**changes), 1.1)) == found


def test_an_entry_that_names_only_the_tensors_type_still_counts():
    mixed = [result(seconds=3)[0] | {"dtype": "mixed int16"}]
    assert len(golden.regressions(golden.read(STORED), mixed, 1.1)) == 1


def test_the_table_gives_each_backends_own_precision():
    stage = STAGE | {"capture_seconds": 3.0, "error_against_eager": None}
    figures = {"steps": 4, "image_seconds": 8.0, "capture_seconds": 3.0, "peak_memory_bytes": 1e9, "speed_up": 2.0}
    eager = RESULT | figures | {"backend": "eager", "stages": {}, "pays_off_after_images": None}
    fx = eager | {"backend": "fx", "dtype": "mixed int16", "stages": {"unet_step": stage}, "pays_off_after_images": 14}
    title, header, eager_row, _, fx_row = comparison.table([eager, fx]).splitlines()
    assert "float32" not in title and eager_row[header.index("precision") :].startswith("float32")
    assert fx_row[header.index("precision") :].startswith("mixed int16")
    assert fx_row[header.index("pays off after (images)") :].startswith("14 ")


def test_saving_keeps_other_devices_and_an_unknown_one_is_no_pass(tmp_path):
    other = copy.deepcopy(result())
    other[0]["device"] = "cuda Y"
    with pytest.raises(sdgraph.InputError, match="no entry for cuda Y"):
        golden.regressions(golden.read(STORED), other, 1.1)
    for results in (result(), other):
        golden.save(tmp_path / "g.json", results)
    assert golden.regressions(golden.read(tmp_path / "g.json"), result() + other, 1.0) == []


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2, "entries": {}}', '{"format": 1, "entries": {"a": {"b": {}}}}']
)
def test_a_bad_golden_file_is_refused_and_kept(tmp_path, text):
    (tmp_path / "g.json").write_text(text)
    with pytest.raises(sdgraph.InputError):
        golden.save(tmp_path / "g.json", result())
    assert (tmp_path / "g.json").read_text() == text
