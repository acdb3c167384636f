"""Where a back end that must be named is available, `check` and `bench` try it after the default.

The CPU back end computes in cdna4's place here, under cdna4's own rules for what it declines.
"""

import json
import re

import pytest
from support import serving_cpu

from mixed_mla.backends import cdna4, cpu
from mixed_mla.cli import check


@pytest.fixture(autouse=True)
def stand_in(monkeypatch, no_gpu):
    for name in "build", "build_append", "build_gather":
        monkeypatch.setitem(vars(cdna4), name, getattr(cpu, name))
    monkeypatch.setattr(check, "LONG", (300, 5))
    monkeypatch.setattr(check, "REPEATS", 2)
    with serving_cpu(cdna4):
        yield


def test_check_reports_both_and_what_is_declined(command):
    status, out, _ = command("check")
    assert status == 0, out
    assert re.findall("Tested the (.*) back end", out) == ["cpu", "cdna4"]
    assert (out.count("declined"), "All 15 checks passed" in out, "torch 2" in out) == (9, True, True)


def test_check_notices_a_result_that_changes_from_call_to_call(command, monkeypatch):
    calls = iter(range(1000))

    class Racing(cpu.build):
        def bind(self, sizes):
            launch = super().bind(sizes)

            def racing(call):
                launch(call)
                call.out.view(-1)[0] = 1e-6 * next(calls)

            return racing

    monkeypatch.setitem(vars(cdna4), "build", Racing)
    status, out, _ = command("check", "--backend", "cdna4")
    assert status == 1 and "mxfp4, long failed: RuntimeError: the same call gave other bits" in out


def test_bench_times_both_and_leaves_out_what_is_declined(command, tmp_path):
    options = "--shapes", "2x70", "--formats", "fp8", "fp16", "--json", tmp_path / "report.json"
    status, out, _ = command("bench", *options)
    assert status == 0, out
    assert re.findall(r", (\w+) back end\n", out) == ["cpu", "cdna4"] and "declines 1 of the 2 cases" in out
    report = json.loads((tmp_path / "report.json").read_text())
    found = [[(x["backend"], x["format"]) for x in own["results"]] for own in (report, *report["opt_in"])]
    assert found == [[("cpu", "fp8"), ("cpu", "fp16")], [("cdna4", "fp8")]]


def test_bench_refuses_a_back_end_that_declines_every_case(command):
    status, _, error = command("bench", "--shapes", "2x70", "--formats", "fp16", "--backend", "cdna4")
    assert status == 2 and "cdna4 declines every case" in error


def test_info_says_that_it_must_be_named(command):
    assert re.search("cdna4 +available on cpu; no card has run it", command("info")[1])
