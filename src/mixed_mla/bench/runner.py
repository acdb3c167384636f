"""Runs cases: each is checked against float64, and timed only if it is right."""

from functools import cache, partial

import torch

from .. import api
from ..runtime import dispatch
from ..runtime.inspection import examine
from ..testing import TOLERANCE, Problem
from . import floor, peers, timing
from .cases import Case
from .results import Result, Rival

# What a back end raises when it declines a call, cannot compile or launch it, or runs out of memory.
FAILURES = (ValueError, RuntimeError, MemoryError)


def judge(error: float, tolerance: float = TOLERANCE) -> str | None:
    """Why a result with this relative error fails, or None."""
    return None if error <= tolerance else f"its error is {error:.1e}; expected at most {tolerance:.0e}."


def reason_of(failure: BaseException) -> str:
    return f"{type(failure).__name__}: {failure}".strip()


def backend_for(problem: Problem, backend: str | None) -> str | None:
    """The one that was asked for, or else the one that decode picks."""
    spec, _ = examine(problem.q, problem.cache, problem.layout)
    verdicts = dispatch.verdicts(spec.device, spec, backend)
    return next((name for name, reason in verdicts if reason is None), backend)


def left_to_others(problem: Problem, backend: str | None) -> bool:
    """Whether that back end must be named, and so serves only some calls, and declines this one."""
    if backend not in dispatch.OPT_IN:
        return False
    extra = problem.extra and (problem.extra.cache, problem.extra.layout)
    spec, _ = examine(
        problem.q, problem.cache, problem.layout, sinks=problem.sinks, mask=problem.mask, extra=extra
    )
    return any(reason for _, reason in dispatch.verdicts(spec.device, spec, backend))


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
            result.failure = reason_of(failure)
        return result if result.failure or result.time_us else None

    def _measure(self, result: Result) -> None:
        on_gpu, backend = self.device.type == "cuda", self.backend
        if on_gpu:
            torch.cuda.empty_cache()
        result.floor_us = self.floor_us(result.case.bytes)  # first, so that its buffer is free again
        problem = result.case.problem(self.device)
        q, kv, layout, scale = problem.q, problem.cache, problem.layout, problem.softmax_scale
        if left_to_others(problem, backend):
            return
        result.backend = backend_for(problem, backend)

        sinks, mask, far = problem.sinks, problem.mask, problem.extra
        extra = (far.cache, far.layout) if far else None

        def call() -> torch.Tensor:
            return api.decode(
                q, kv, layout, softmax_scale=scale, sinks=sinks, mask=mask, extra=extra, backend=backend
            )

        result.error = problem.error(call())
        result.failure = judge(result.error)
        if result.failure is None:
            time_us = timing.microseconds(call, self.device)
            result.host_us = timing.host_microseconds(call, self.device) if on_gpu else None
            result.time_us = time_us
        if self.with_peers:
            result.rivals = [self._rival(problem, *each) for each in peers.settings(result.case, self.device)]

    def _rival(self, problem: Problem, peer: str, setting: peers.Setting) -> Rival:
        rival = Rival(peer, setting.name)
        try:
            call = setting.prepare(problem)
            rival.error = problem.error(call().reshape(*problem.q.shape[:-1], -1))
            rival.failure = judge(rival.error, setting.tolerance)
            if rival.failure is None:
                rival.time_us = timing.microseconds(call, self.device)
        except Exception as failure:  # each project has its own ways to refuse a call
            rival.failure = reason_of(failure)
        return rival
