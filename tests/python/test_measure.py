"""Communicator.measure, and the formats that Report.suggest selects."""

import ml_dtypes
import numpy as np
import pytest

from harness import parametrize_worlds
from harness.arrays import assert_same_bits, copy_to_device, make_gaussian, to_numpy
from harness.worlds import ONE_WORLD_PER_TRANSPORT
from reference import ERROR_BOUNDS


@parametrize_worlds("threads:2", "nccl:2")
def test_suggested_format_does_not_flush_small_columns(pool):
    def run_rank(rank):
        for outlier_scale in (100, 1e3, 1e6, 1e9):
            values = make_gaussian((64, 1024), rank.rank)
            values[:, ::32] *= outlier_scale
            report = rank.comm.measure({"weight": copy_to_device(values, rank.device)})
            for tolerance in (1e-2, 0.05, 0.3, 1.0):
                tensors = {"weight": copy_to_device(values, rank.device)}
                rank.comm.all_reduce(tensors, report.suggest(tolerance))
                flushed_share = np.mean(to_numpy(tensors["weight"]) == 0)
                assert flushed_share < 0.05, (outlier_scale, tolerance)

    pool.run(run_rank)


@parametrize_worlds("threads:2", "nccl:2")
def test_most_accurate_format_of_similar_size_is_suggested(pool):
    def run_rank(rank):
        values = make_gaussian(30_000, rank.rank)
        inputs = {
            "gaussian": values,
            # Zeros of the input do not count as flushed.
            "sparse": values * (np.arange(len(values)) // 256 % 10 == 0),
            "cast from bf16": values.astype(ml_dtypes.bfloat16).astype(np.float32),
        }
        tensors = {name: copy_to_device(array, rank.device) for name, array in inputs.items()}
        tensors["half"] = copy_to_device(values.astype(np.float16), rank.device)
        report = rank.comm.measure(tensors)
        policies = [report.suggest(tolerance) for tolerance in (5e-3, 0.1, 0.5)]
        for name in inputs:
            assert [policy.get(name) for policy in policies] == ["fp16", "int8", "int4"], name
        assert [policy.get("half") for policy in policies] == ["none", "int8", "int4"]

    pool.run(run_rank)


@parametrize_worlds("threads:2", "nccl:2")
def test_suggested_rules_match_names_literally(pool):
    def run_rank(rank):
        names = ["w*", "w[0]", "{a,b}", " w", "w\n", "größe", "\x1b[2J"]
        tensors = {
            name: copy_to_device(make_gaussian(1000, rank.rank), rank.device) for name in names
        }
        report = rank.comm.measure(tensors)
        policy = report.suggest(0.1)
        assert [policy.get(name) for name in names] == ["int8"] * len(names)
        assert [policy.get(name) for name in ("w", "w0", "a")] == ["fp16"] * 3
        rows = str(report).split("\n")
        assert len(rows) == 1 + len(names) and all(row.isprintable() for row in rows)

    pool.run(run_rank)


@parametrize_worlds(*ONE_WORLD_PER_TRANSPORT)
def test_measure_suggests_the_same_policy_on_all_ranks(pool):
    def run_rank(rank):
        inputs = {
            "gaussian": make_gaussian(30_000, rank.rank),
            "outliers": make_gaussian(10_000, rank.rank),
        }
        inputs["outliers"][::32] *= 30
        tensors = {name: copy_to_device(values, rank.device) for name, values in inputs.items()}
        report = rank.comm.measure(tensors, "bf16")
        for name, values in inputs.items():
            assert_same_bits(tensors[name], values)
        rows = report.to_dict()
        assert rows["gaussian"]["format"] == "bf16"
        assert rows["gaussian"]["share"] == pytest.approx(0.75, abs=0.01)
        assert 1e-3 < rows["gaussian"]["error"] <= ERROR_BOUNDS["bf16"]
        assert report._with_compression("int4").to_dict()["outliers"]["flushed"] > 0.3
        assert "gaussian" in str(report) and "int8" in str(report)
        suggested_formats = [
            report.suggest(tolerance).get("gaussian") for tolerance in (0, 1e-3, 1e-2, 0.5)
        ]
        assert suggested_formats == ["none", "fp16", "int8", "int4"]
        return repr(rows)

    assert len(set(pool.run(run_rank))) == 1


@parametrize_worlds("threads:2", "nccl:2")
def test_measure_reports_each_of_3000_tensors_separately(pool):
    def run_rank(rank):
        values = np.ones((3000, 2), np.float32)
        values[::7, 0] = 1e-20
        rows = (
            rank.comm.measure(list(copy_to_device(values, rank.device)), "fp16").to_dict().values()
        )
        assert [row["flushed"] > 0 for row in rows] == list(values[:, 0] < 1)

    pool.run(run_rank)
