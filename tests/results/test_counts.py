"""The typed counts in a record."""

import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from scnnbench import analyze
from scnnbench.results.counts import CountsInfo
from scnnbench.results.store import read_record

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def counts_json():
    return analyze("lenet5").to_json()


def test_counts_serialize_to_the_analyzers_json(counts_json):
    counts = CountsInfo.model_validate(counts_json)
    assert (counts.params, counts.is_complete) == (61_706, True)
    assert json.dumps(counts.model_dump(mode="json")) == json.dumps(counts_json)


@pytest.mark.parametrize(
    "overrides",
    [{"macs": -1}, {"params": "7"}, {"flops": 1.5}, {"uncounted": None}, {"layers": [{"macs": 1}]}],
)
def test_invalid_counts_are_rejected(counts_json, overrides):
    with pytest.raises(ValidationError, match=next(iter(overrides))):
        CountsInfo.model_validate(counts_json | overrides)


def test_published_records_round_trip_without_loss():
    paths = sorted(REPOSITORY_ROOT.glob("reports/results/*.json"))
    assert paths
    for path in paths:
        expected = json.loads(path.read_bytes())
        assert read_record(path).model_dump(mode="json", exclude_unset=True) == expected, path
