"""Runs cases: each is checked against float64, and timed only if it is right."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import api
from ..backends.contract import Spec
from ..runtime import dispatch
from ..runtime.inspection import examine
from ..testing import TOLERANCE, Problem, relative_error
from . import floor, peers, timing
from .cases import Case
from .results import Result, Rival
from .step import Step

# What a back end raises when it declines a call, cannot compile or launch it, or runs out of memory.
FAILURES = (ValueError, RuntimeError, MemoryError)


def judge(error: float, tolerance: float = TOLERANCE) -> str | None:
    """Why a result with this relative error fails, or None."""
    return None if error <= tolerance else f"its error is {error:.1e}; expected at most {tolerance:.0e}."


def reason_of(failure: BaseException) -> str:
    return f"{type(failure).__name__}: {failure}".strip()


def _spec_of(problem: Problem, batch_invariant: bool) -> Spec:
    options = {name: getattr(problem, name) for name in ("q_indptr", "q_scale", "sinks", "mask")}
    options["extra"] = problem.extra and (problem.extra.cache, problem.extra.layout)
    return examine(problem.q, problem.cache, problem.layout, batch_invariant=batch_invariant, **options)[0]


def backend_for(problem: Problem, backend: str | None, batch_invariant: bool = False) -> str | None:
    """The one that was asked for, or else the one that decode picks."""
    spec = _spec_of(problem, batch_invariant)
    verdicts = dispatch.verdicts(spec.device, spec, backend)
    return next((name for name, reason in verdicts if reason is None), backend)


def left_to_others(problem: Problem, backend: str | None, batch_invariant: bool = False) -> bool:
    """Whether that back end must be named, and so serves only some calls, and declines this one."""
    if backend not in dispatch.OPT_IN:
        return False
    spec = _spec_of(problem, batch_invariant)
    return any(reason for _, reason in dispatch.verdicts(spec.device, spec, backend))


def _decode(problem: Problem, batch_invariant: bool, backend: str | None) -> Callable[[], Tensor]:
    """With less of the host's time round it than `Problem.decode` has."""
    extra = (problem.extra.cache, problem.extra.layout) if problem.extra else None
    return lambda: api.decode(
        problem.q,
        problem.cache,
        problem.layout,
        softmax_scale=problem.softmax_scale,
        q_indptr=problem.q_indptr,
        q_scale=problem.q_scale,
        sinks=problem.sinks,
        mask=problem.mask,
        extra=extra,
        batch_invariant=batch_invariant,
        backend=backend,
    )


class _Trial:
    """A case's problem, with the float64 answer that we and each peer are held to."""

    def __init__(self, case: Case, problem: Problem) -> None:
        self.case, self.problem, self.answers = case, problem, [out for out, _ in problem.expected()]

    def _error(self, out: Tensor) -> float:
        own = self.problem.split(out.reshape(*self.problem.q.shape[:-1], -1))
        return max(relative_error(got, want) for got, want in zip(own, self.answers, strict=True))

    def enter(self, entry: Result | Rival, call: Callable[[], Any], tolerance: float = TOLERANCE) -> None:
        """`call` gives a result, or in a step one for each layer."""
        case, device = self.case, self.problem.q.device
        entry.error = max(map(self._error, call() if case.layers else [call()]))
        entry.failure = judge(entry.error, tolerance)
        if entry.failure is None and case.busy_sms:
            entry.time_us = timing.microseconds_beside(call, case.busy_sms, device)
        elif entry.failure is None:
            entry.time_us = timing.microseconds(call, device) / (case.layers or 1)

    def rival(self, rival: Rival, prepare: Callable[[], Callable[[], Any]], tolerance: float) -> Rival:
        try:
            self.enter(rival, prepare(), tolerance)
        except Exception as failure:  # each project has its own ways to refuse a call
            rival.failure = reason_of(failure)
        return rival


class Runner:
    """One run on one device. Cases that have the same bytes share a floor."""

    def __init__(self, device: torch.device, backend: str | None = None, with_peers: bool = False) -> None:
        self.device, self.backend, self.with_peers = device, backend, with_peers
        self.floor_us = cache(partial(floor.microseconds, device=device))

    def run(self, case: Case) -> Result | None:
        """None if the case is left to other back ends."""
        result = Result(case)
        try:
            self._measure(result)
        except FAILURES as failure:
            result.failure, result.time_us = reason_of(failure), None
        return result if result.failure or result.time_us else None

    def _measure(self, result: Result) -> None:
        case, layers = result.case, result.case.layers or 1
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        whole = self.floor_us(case.bytes * layers)  # first, so that its buffer is free again
        result.floor_us = whole and whole / layers
        problem = case.problem(self.device)
        if not left_to_others(problem, self.backend, case.batch_invariant):
            result.backend = backend_for(problem, self.backend, case.batch_invariant)
            (self._measure_step if case.layers else self._measure_call)(result, problem)

    def _measure_call(self, result: Result, problem: Problem) -> None:
        trial, call = (
            _Trial(result.case, problem),
            _decode(problem, result.case.batch_invariant, self.backend),
        )
        trial.enter(result, call)
        if result.time_us and self.device.type == "cuda":
            result.host_us = timing.host_microseconds(call, self.device)
        if self.with_peers:
            result.rivals = [
                trial.rival(Rival(peer, setting.name), partial(setting.prepare, problem), setting.tolerance)
                for peer, setting in peers.settings(result.case, self.device)
            ]

    def _measure_step(self, result: Result, problem: Problem) -> None:
        case, step = result.case, Step.of(problem, result.case.layers)
        trial = _Trial(case, problem)
        trial.enter(result, step.recorded(step.ours(case.two_calls, self.backend)))

        def rival(peer: str, setting: peers.StepSetting) -> Rival:
            entry = Rival(peer, setting.name, append=setting.append)
            return trial.rival(entry, lambda: step.recorded(setting.prepare(step)), setting.tolerance)

        if self.with_peers and not case.two_calls:  # they would be the same in both rows
            result.rivals = [rival(*each) for each in peers.step_settings(case, self.device)]
