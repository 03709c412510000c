"""Limits on the files that the package reads."""

import pytest

from attention_dispatch import InvalidArguments
from attention_dispatch.auto.tuning_file import TuningFile
from attention_dispatch.bench.results import Results
from attention_dispatch.conformance import Report
from attention_dispatch.utils import files


@pytest.mark.parametrize("model", [TuningFile, Results, Report])
@pytest.mark.parametrize("depth", [33, 200_000])
@pytest.mark.parametrize("opening, closing", [("[", "]"), ('{"a":', "}")])
def test_deep_nesting_is_refused(tmp_path, model, depth, opening, closing):
    path = tmp_path / "deep.json"
    path.write_text(opening * depth + "0" + closing * depth)
    with pytest.raises(InvalidArguments, match="nests over 32 deep"):
        files.read_versioned(path, model)


def test_a_huge_file_is_refused(tmp_path):
    path = tmp_path / "huge.json"
    with path.open("wb") as file:
        file.truncate(2**26 + 1)
    with pytest.raises(InvalidArguments, match="over 64 MiB"):
        files.read_versioned(path, TuningFile)
