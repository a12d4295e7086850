"""The files that epbench plan writes."""

from pathlib import Path

import epmesh
import pytest
from ranks import REPOSITORY, Job, Rank
from reference import assert_same, batch, expected, run_experts

SAMPLE = REPOSITORY / "ep/testdata/placement.json"


def test_a_group_serves_with_a_files_table(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        placed = epmesh.PlacementFile(SAMPLE)
        assert (placed.experts, placed.ranks, placed.max_local_experts) == (4, 2, 3)
        assert placed.table(7) == [[0], [1], [1], [0]]
        with rank.group(experts=placed.experts, max_local_experts=placed.max_local_experts) as group:
            group.placement.set(placed.table(3))
            assert group.placement.local() == ([0, 1], [0, 2, 3])[rank.number]
            mine = batch(rank.number, 5)
            mine = mine._replace(ids=mine.ids.clamp(max=3))
            step = group.dispatch(*mine)
            step.output.copy_(run_experts(step.input, step.offsets, group.placement.local()))
            assert_same(step.combine(), expected(mine))

    cpu.run(2, main)


def test_a_bad_file_is_explained(tmp_path: Path) -> None:
    path = tmp_path / "placement.json"
    for old, new, cause in (
        ("epmesh-placement", "other", "not a placement"),
        ('"format_version": 1', '"format_version": 2', "format_version is 2"),
        ('"ranks": 2,', "", "lacks the field 'ranks'"),
        ('"layer": 3, ', "", "only one for a layer"),
        ("]}\n", "", "line 4"),
        ('{"table"', '{"layer": 2, "table"', r"no table for layer 7, but for \[2, 3\]"),
    ):
        path.write_text(SAMPLE.read_text().replace(old, new, 1))
        with pytest.raises(epmesh.BadInputError, match=cause):
            epmesh.PlacementFile(path).table(7)
