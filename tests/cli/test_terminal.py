"""Whatever becomes of stdout and stderr, files are written and the status is that of the work."""

import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from mixed_mla import api
from mixed_mla.bench import timing

BENCH = "bench --shapes 1x9 --formats bf16 --json é.json"


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path, no_gpu):
    monkeypatch.chdir(tmp_path)


def abandoned_pipe():
    """Closing it raises if text is left in its buffer, as Python's exit would."""
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


@pytest.mark.parametrize(
    ("words", "want", "files"),
    [
        (f"{BENCH} --plot plot.svg", 0, {"é.json", "plot.svg"}),
        ("export", 0, {"submission.py"}),
        ("check", 0, set()),
        ("info", 0, set()),
        ("--help", 0, set()),
        ("export -o missing/entry.py", 2, set()),
    ],
)
def test_no_reader_is_needed(command, monkeypatch, words, want, files):
    monkeypatch.setenv("FORCE_COLOR", "1")  # for a progress bar
    with abandoned_pipe() as out, abandoned_pipe() as errors, redirect_stdout(out), redirect_stderr(errors):
        status = command(*words.split())[0]
    assert (status, set(os.listdir())) == (want, files)


def test_a_failed_case_gives_status_1_with_no_reader(command, monkeypatch):
    decode = api.decode
    monkeypatch.setattr(api, "decode", lambda *arguments, **options: -decode(*arguments, **options))
    with abandoned_pipe() as out, redirect_stdout(out):
        assert command(*BENCH.split()) == (1, "", "")
    assert json.loads(Path("é.json").read_text())["results"][0]["failure"]


def test_a_library_that_prints_after_the_reader_has_left_fails_no_case(command, monkeypatch):
    reader, writer = map(open, os.pipe(), "rw")

    def microseconds(*_):
        reader.close()
        print("compiling", flush=True)
        return 1.0

    monkeypatch.setattr(timing, "microseconds", microseconds)
    with writer, redirect_stdout(writer):
        assert command(*BENCH.split()) == (0, "", "")
    assert json.loads(Path("é.json").read_text())["results"][0]["time_us"] == 1


@pytest.mark.parametrize(("words", "shown"), [(BENCH, r"\xb5s"), ("export -o é.py", r"Wrote \xe9.py")])
def test_what_ascii_lacks_is_escaped(command, words, shown):
    with open("log", "w", encoding="ascii") as out, redirect_stdout(out):
        assert command(*words.split()) == (0, "", "")
    assert shown in Path("log").read_text()
    assert Path(words.split()[-1]).exists()


def test_streams_that_were_closed_from_the_start_are_not_missed(command):
    with redirect_stdout(None), redirect_stderr(None):
        assert command(*BENCH.split())[0] == 0
    assert Path("é.json").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_behind_stdout_is_an_error_once_the_files_are_written(command):
    with open("/dev/full", "w") as out, redirect_stdout(out):
        status, _, error = command(*BENCH.split())
    assert status == 2 and "stdout cannot be written" in error
    assert Path("é.json").exists()


def test_quality_keeps_its_json_with_no_reader_and_replaces_it_the_next_time(command):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + i): i for i in range(97)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("model")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=97, **sizes)).save_pretrained("model")
    for window in 64, 70:
        words = f"quality model --tokens 70 --window {window} --formats fp8 --json report.json".split()
        with abandoned_pipe() as pipe, redirect_stdout(pipe), redirect_stderr(pipe):
            assert command(*words)[0] == 0
        assert json.loads(Path("report.json").read_text())["window"] == window
