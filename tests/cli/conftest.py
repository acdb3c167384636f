"""The command, run in this process and at small sizes."""

import pytest

from mixed_mla.bench import cases, timing
from mixed_mla.cli import check, machine, main


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(timing, "CPU_REPEATS", 1)
    monkeypatch.setattr(timing, "CPU_FLUSH_BYTES", 1 << 10)
    monkeypatch.setattr(cases, "CPU_SHRINK", 32)
    monkeypatch.setattr(check, "LENGTHS", (0, 1, 70))
    for variable in "COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE":
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def command(capsys):
    """Runs the command, and returns its status, stdout and stderr."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(machine, "gpu", lambda: None)


@pytest.fixture
def no_measuring(monkeypatch):
    monkeypatch.setattr(timing, "microseconds", lambda *_, **__: pytest.fail("something was timed"))
