"""The `mixed-mla` command. Nothing here depends on how long anything takes."""

import itertools
import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import mixed_mla
from mixed_mla import api, formats, testing
from mixed_mla.bench import cases, floor, peers, timing
from mixed_mla.bench.results import Report, Result, Rival
from mixed_mla.bench.runner import Runner
from mixed_mla.cli import check, plot, table
from mixed_mla.runtime import dispatch

TINY = ("--shapes", "2x70", "3x33")
CPU = torch.device("cpu")


@pytest.fixture
def bench(command, tmp_path):
    """Runs `bench`, and returns its status, stdout and JSON."""

    def run(*arguments):
        status, out, _ = command("bench", "--json", tmp_path / "report.json", *arguments)
        text = (tmp_path / "report.json").read_text()
        return status, out, json.loads(text, parse_constant=pytest.fail)

    return run


def spoil_fp8(monkeypatch, spoil):
    """Passes the results of decode over an fp8 cache through `spoil`."""
    decode = api.decode

    def spoiled(q, cache, *arguments, **options):
        out = decode(q, cache, *arguments, **options)
        return spoil(out) if cache.format == "fp8" else out

    monkeypatch.setattr(api, "decode", spoiled)


def out_of_memory(out):
    raise torch.OutOfMemoryError("no room for [this]")


def test_the_package_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "mixed_mla", "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"mixed-mla {mixed_mla.__version__}\n")


def test_info_names_versions_back_ends_and_the_compile_cache(command, monkeypatch, tmp_path, no_gpu):
    folder = tmp_path / ("[bold]" + "long" * 30)
    monkeypatch.setenv("MIXED_MLA_CACHE_DIR", str(folder))
    status, out, _ = command("info")
    assert status == 0
    reason = dispatch.load("hopper").unavailable(torch.device("cpu"))
    for fact in mixed_mla.__version__, torch.__version__, *dispatch.BACKENDS, reason, str(folder):
        assert fact in out


def test_check_covers_every_format_and_layout(command):
    status, out, _ = command("check")
    assert status == 0, out
    assert {*formats.FORMATS, *testing.LAYOUTS, "passed:"} <= set(out.split())


@pytest.mark.parametrize("options", [[], ["--backend", "cpu"]])
def test_check_names_the_back_end_that_it_tested(command, no_gpu, options):
    assert re.findall("Tested .*", command("check", *options)[1]) == ["Tested the cpu back end."]


def test_check_names_the_cases_that_decode_gave_to_another_back_end(command, monkeypatch, no_gpu):
    def pick(problem, backend):
        return "triton" if (problem.cache.format, problem.q.shape[-2]) == ("bf16", 16) else "hopper"

    monkeypatch.setattr(check, "backend_for", pick)
    assert re.findall("Tested .*", command("check")[1]) == [
        "Tested the hopper back end.",
        "Tested the triton back end, in its place, for bf16 ragged, bf16 page_list, bf16 narrowest.",
    ]


@pytest.mark.parametrize("spoil", [lambda out: out * 1.02, out_of_memory])
def test_check_names_what_fails(command, monkeypatch, no_gpu, spoil):
    spoil_fp8(monkeypatch, spoil)
    status, out, _ = command("check")
    assert status == 1
    failed = [line.partition(" failed: ")[0] for line in out.splitlines() if " failed: " in line]
    assert failed == [f"fp8, {case}" for case in (*testing.LAYOUTS, "narrowest", "options")]


def test_check_notices_a_cache_that_was_never_written(command, monkeypatch, no_gpu, request):
    def blank(cache, *_):
        cache.data.view(torch.uint8).zero_()

    monkeypatch.setattr(dispatch.load("cpu"), "build_append", lambda *_: blank)
    dispatch.forget()
    request.addfinalizer(dispatch.forget)
    status, out, _ = command("check")
    assert status == 1
    assert "bf16, quantize failed" in out


def test_bench_reports_each_shape_in_each_format(bench):
    status, out, report = bench(*TINY)
    assert status == 0, out
    rows = report["results"]
    assert [(row["format"], row["batch"], row["length"]) for row in rows] == [
        (format, *shape)
        for format in ("bf16", "fp8", "mxfp4", "int6", "mxfp4_16")
        for shape in ((2, 70), (3, 33))
    ]
    assert [row["bytes"] for row in rows[::2]] == [140 * size for size in (1152, 576, 306, 448, 324)]
    for row in rows:
        assert row["failure"] is None
        assert 0 < row["error"] <= testing.TOLERANCE
        assert row["gb_per_s"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3)
        assert row["floor_share"] == pytest.approx(row["floor_us"] / row["time_us"])
        assert (row["host_us"] is None) == (row["backend"] == "cpu")
        assert f"{row['time_us']:,.1f}" in out
    mean = math.sqrt(rows[0]["time_us"] * rows[1]["time_us"])
    assert report["geometric_means"]["bf16"]["time_us"] == pytest.approx(mean)
    assert out.count("geometric mean") == 5
    assert report["device"] in out


def test_bench_without_a_gpu_says_so_and_runs_smaller_shapes(bench, monkeypatch, no_gpu):
    monkeypatch.setattr(cases, "CPU_SHAPES", [(1, 10)])
    status, out, report = bench()
    assert status == 0
    assert "No GPU was found" in out
    assert {row["name"] for row in report["results"]} == {"1 x 10"}


def test_the_serving_suite_compares_rows_with_their_baselines(bench, no_gpu):
    status, out, report = bench("--suite", "serving", "--formats", "mxfp4")
    assert status == 0
    rows = {row["name"]: row for row in report["results"]}
    for name, baseline in ("page size 64", "contiguous"), ("page size 1", "contiguous"), ("skewed", "even"):
        assert rows[name]["bytes"] == rows[baseline]["bytes"]
        assert rows[name]["relative_time"] == pytest.approx(rows[name]["time_us"] / rows[baseline]["time_us"])
    row = rows["128 heads, q_len 2"]
    assert row["tflops"] == pytest.approx(2 * 256 * row["tokens"] * (576 + 512) / row["time_us"] / 1e6)
    assert "TFLOPS" in out
    assert all(name in out for name in rows)
    assert max(len(line) for line in out.splitlines()) <= 100
    assert "\x1b" not in out
    assert "…" not in out


def test_the_models_suite_has_every_width_and_each_option(bench, no_gpu, monkeypatch):
    monkeypatch.setattr(cases, "CPU_SHRINK", 64)
    status, out, report = bench("--suite", "models", "--formats", "fp8", "fp8_v4")
    assert status == 0
    rows = {row["name"]: row for row in report["results"]}
    for latent, rotary in formats.ALL_WIDTHS:
        row = rows[f"{latent} + {rotary}"]
        assert (row["bytes"], row["baseline"]) == (4 * 128 * (latent + rotary), "512 + 64")
    assert rows["1 x 64, top-8"]["bytes"] == 2 * (2 + 8) * 583
    assert max(len(line) for line in out.splitlines()) <= 100
    (tree,) = (case.problem(torch.device("cpu")).mask for case in cases.models(["fp8"], 64) if case.tree)
    assert tree.int().tolist() == [[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]]


def test_an_fp8_query_is_judged_by_its_own_values_beside_the_bf16_peers(no_gpu):
    chosen = [case for case in cases.serving(["bf16", "fp8"], 64) if case.heads == 64]
    assert [(case.format, case.fp8_query) for case in chosen] == [
        ("bf16", False),
        ("fp8", False),
        ("fp8", True),
    ]
    assert chosen[2].problem(CPU).q.dtype == torch.float8_e4m3fn
    results = [Runner(CPU).run(case) for case in chosen]
    assert all(0 < result.error <= testing.TOLERANCE for result in results)
    results[0].rivals = [Rival("FlashMLA", "dense", time_us=7.0)]
    assert Report("serving", "", {}, "", results).fastest_bf16_peer(results[2]) == 7.0


def test_each_cliff_follows_its_baseline(bench, no_gpu):
    status, out, report = bench("--suite", "cliffs")
    assert status == 0, out
    assert "A CPU has no SMs to keep busy" in out
    assert [
        (row["name"], row["baseline"]) for row in report["results"] if row["name"] != row["baseline"]
    ] == [
        ("one of q_len 2", "packed, all q_len 1"),
        ("6 rows of no request", "packed, all q_len 1"),
        ("7 empty requests", "no padding"),
        ("batch_invariant", "one long request"),
        ("15/16 of it -1", "sparse top-64"),
    ]
    assert all(row["format"] == "fp8" and row["relative_time"] for row in report["results"])


def test_the_cliffs_are_what_their_names_say(monkeypatch):
    suite = {case.name: case for case in cases.cliffs(None, 32)}
    assert suite["one of q_len 2"].problem(CPU).q_indptr.tolist() == [0, 2, 3]
    spare = suite["6 rows of no request"].problem(CPU)
    assert (len(spare.q), spare.q_indptr.tolist()) == (8, [0, 1, 2])
    assert suite["7 empty requests"].problem(CPU).layout.lengths.tolist() == [256] + [0] * 7
    assert (suite["15/16 of it -1"].problem(CPU).layout.indices >= 0).tolist() == [
        [[True] * 4 + [False] * 60]
    ] * 4
    monkeypatch.setattr(api, "decode", decode := mock.Mock(wraps=api.decode))
    Runner(CPU).run(suite["batch_invariant"])
    assert decode.call_args.kwargs["batch_invariant"]


def test_a_step_is_timed_for_each_layer_by_new_by_two_calls_and_by_peers(bench, no_gpu, monkeypatch):
    monkeypatch.setattr(timing, "microseconds", lambda call, device: 10.0)
    status, out, report = bench("--suite", "step", "--formats", "bf16", "mxfp4", "--peers")
    assert status == 0, out
    rows = report["results"]
    assert [(row["batch"], row["two_calls"]) for row in rows] == [
        (4, False),
        (4, True),
        (32, False),
        (32, True),
    ] * 2
    assert {(row["layers"], row["time_us"], row["floor_us"]) for row in rows} == {(2, 5.0, 5.0)}
    assert 5.0 in [peer["time_us"] for peer in rows[0]["peers"]]
    assert "with no graph" in out and "PyTorch appends with torch's index_copy_" in out


def test_a_step_fails_if_one_layer_does_not_append(monkeypatch):
    decode, calls = api.decode, itertools.count()
    # The fourth call is the last layer's, when it is judged.
    monkeypatch.setattr(
        api, "decode", lambda *x, new, **options: decode(*x, new=None if next(calls) == 3 else new, **options)
    )
    result = Runner(CPU).run(cases.step(["fp8"], 32)[0])
    assert (result.error, result.time_us) == (math.inf, None)


@pytest.mark.parametrize("suite", ["cliffs", "step"])
def test_graphs_and_busy_sms_on_a_card(pooled_gpu, suite):
    case = cases.SUITES[suite](["fp8"], 32)[-1]
    result = Runner(pooled_gpu.device, pooled_gpu.backend).run(case)
    assert (case.layers or case.busy_sms) and result.failure is None and result.time_us > 0


def test_the_widest_tables_of_a_card_are_not_cut_short(capsys):
    rivals = [Rival(peer, "", time_us=1234.5) for peer in plot.MARKERS]
    results = [
        Result(case, "hopper", 1e-3, None, 1234.5, 1234.5, 12.5, rivals) for case in cases.serving(None)
    ]
    table.show(Report("serving", "", {}, "", results))
    out = capsys.readouterr().out
    assert "…" not in out and max(len(line) for line in out.splitlines()) <= 100


def test_the_serving_suite_at_full_size():
    suite = {(case.format, case.name): case for case in cases.serving(None)}
    assert suite["bf16", "skewed"].tokens == suite["bf16", "even"].tokens == 131072 + 63 * 1024
    assert [name for format, name in suite if format == "fp8_block"] == ["sparse top-2048"]


@pytest.mark.parametrize("spoil", [lambda out: out * 1.02, lambda out: out * torch.nan, out_of_memory])
def test_a_failing_case_is_reported_and_not_timed(bench, monkeypatch, spoil):
    spoil_fp8(monkeypatch, spoil)
    status, out, report = bench(*TINY)
    assert status == 1
    for row in report["results"]:
        assert (row["time_us"] is None) == (row["failure"] is not None) == (row["format"] == "fp8")
        assert not row["failure"] or f"fp8, {row['name']} failed: {row['failure']}" in out
    assert report["geometric_means"]["fp8"]["time_us"] is None
    assert report["geometric_means"]["mxfp4"]["time_us"] > 0


def test_a_time_below_the_floor_is_flagged(bench, monkeypatch):
    monkeypatch.setattr(floor, "microseconds", lambda size, device: 1e9)
    _, out, report = bench(*TINY, "--formats", "bf16")
    assert all(row["below_floor"] for row in report["results"])
    assert "below the floor" in out


def test_noise_is_not_flagged():
    result = Result(cases.leaderboard([(1, 1)], None)[0], floor_us=100.0)
    assert [replace(result, time_us=time).below_floor for time in (110, 99, 90)] == [False, False, True]


def test_equal_bytes_share_a_floor(bench, monkeypatch):
    sizes = []
    monkeypatch.setattr(floor, "microseconds", lambda size, device: sizes.append(size) or 1.0)
    bench("--shapes", "2x8", "4x4", "--formats", "bf16", "fp16", "fp8")
    assert sizes == [16 * 1152, 16 * 576]


def test_a_device_with_no_floor_is_still_timed(bench, monkeypatch):
    monkeypatch.setattr(floor, "reads", lambda data: [])
    status, _, report = bench(*TINY, "--formats", "bf16")
    assert status == 0
    assert all(row["time_us"] and row["floor_share"] is None for row in report["results"])


def test_the_progress_bar_goes_to_a_terminal_only(command, monkeypatch):
    assert "fp8, 3 x 33" not in command("bench", *TINY, "--formats", "fp8")[2]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "fp8, 3 x 33" in command("bench", *TINY, "--formats", "fp8")[2]


def test_the_plot_names_the_device_and_shows_failures(bench, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    spoil_fp8(monkeypatch, out_of_memory)
    _, _, report = bench(*TINY, "--plot", tmp_path / "plot.svg")
    drawing = (tmp_path / "plot.svg").read_text()
    assert all(text in drawing for text in (report["device"], "3 x 33", "mxfp4", "fp8 failed"))


def test_each_format_has_a_colour_of_its_own():
    assert len({plot.COLOURS[format] for format in formats.FORMATS}) == len(formats.FORMATS)


def test_a_plot_without_matplotlib_is_refused_at_once(command, monkeypatch, tmp_path, no_measuring):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, _, error = command("bench", "--plot", tmp_path / "plot.png")
    assert status == 2
    assert "mixed-mla[plot]" in error


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("", "command"),
        ("bench --shapes 4", "--shapes"),
        ("bench --shapes 0x64", "--shapes"),
        ("bench --shapes 99999x99999", "--shapes"),
        ("bench --shapes 2x64 --suite serving", "--shapes"),
        ("bench --suite other", "--suite"),
        ("bench --formats fp4", "--formats"),
        ("bench --backend other", "--backend"),
        ("bench --backend hopper --json new.json", "--backend hopper is unavailable"),
        ("check --backend hopper", "--backend hopper is unavailable"),
        ("bench --json missing/report.json", "--json"),
        ("bench --json .", "--json"),
        ("bench --json old.json --plot missing/plot.png", "--plot"),
        ("bench --plot plot.txt", "--plot"),
        ("bench --plot plot.png --json plot.png", "--plot"),
        ("bench --plot plot.png --json other/../plot.png", "both name"),
        ("export -o old.json", "--force"),
        ("quality model --json old.json --text ./old.json", "both name"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_touched(
    command, monkeypatch, tmp_path, no_gpu, no_measuring, arguments, named
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.json").write_text("kept")
    status, out, error = command(*arguments.split())
    assert (status, out) == (2, "")
    assert named in error.splitlines()[-1]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "kept"}


@pytest.mark.parametrize("body", ["raise OSError('libcudart')", "import libcudart"])
def test_a_peer_that_cannot_be_imported_is_left_out_with_its_reason(monkeypatch, tmp_path, body):
    (tmp_path / "broken_peer.py").write_text(body)
    monkeypatch.syspath_prepend(tmp_path)
    imported = peers.installed.imported.__wrapped__
    with pytest.warns(UserWarning, match="libcudart") as warned:
        assert imported("broken_peer") is imported("absent_peer.kernels") is None
    assert len(warned) == 1


def test_peers_are_checked_then_timed_beside_us(bench, no_gpu, monkeypatch, tmp_path):
    settings = peers.settings

    def more(case, device):
        yield from settings(case, device)
        yield "FlashMLA", peers.Setting("wrong", lambda problem: lambda: problem.decode() * 1.1)
        yield "FlashInfer", peers.Setting("unwilling", lambda problem: {}["no such kernel"])

    monkeypatch.setattr(peers, "settings", more)
    status, out, report = bench("--peers", *TINY, "--plot", tmp_path / "plot.png")
    assert status == 0 and "bf16 peer" in out and "no such kernel" in out
    *pytorch, wrong, unwilling = report["results"][0]["peers"]
    assert any(x["time_us"] and x["error"] <= testing.TOLERANCE for x in pytorch)
    assert wrong["time_us"] is unwilling["time_us"] is None
    assert wrong["error"] == pytest.approx(0.1, abs=0.01)
