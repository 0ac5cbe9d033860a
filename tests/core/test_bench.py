import json

from click.testing import CliRunner

from kernport import bench, cli


def test_bench_reports_each_call_against_the_roof_that_limits_it(monkeypatch):
    monkeypatch.setattr(bench, "CALLS", bench.CALLS[:2])
    report = json.loads(CliRunner().invoke(cli.bench, ["--backend", "portable", "--json"]).stdout)
    assert {"memory", "float32"} <= set(report["roofs"])
    assert [each["call"].partition("(")[0] for each in report["results"]] == ["rms_norm", "gemm"]
    assert {each["backend"] for each in report["results"]} == {"portable"}
    assert report["results"][0]["roof"] == "memory"
    assert "of roof" in CliRunner().invoke(cli.bench, ["--backend", "fallback"]).stdout
