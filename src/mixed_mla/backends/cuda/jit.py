"""CUDA C++ to cubins, by NVRTC, with a cache on disk."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

SOURCES = Path(__file__).parent / "csrc"
OPTIONS = ("-std=c++17", "-default-device", "-Xptxas=-v")
SLOWED = "Potential Performance Loss"  # ptxas: wgmma made serial, or setmaxnreg ignored
DIGEST_BYTES = hashlib.sha256().digest_size


class Variant(NamedTuple):
    """One compilation of `<folder>/<kernel>.cu`, whose entry point has the same name."""

    folder: Path  # the kernel may include its headers, and those of SOURCES
    kernel: str
    arch: str
    defines: tuple[tuple[str, object], ...] = ()

    @property
    def flags(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.defines]

    def __str__(self) -> str:
        return " ".join([self.kernel, *self.flags])


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda.bindings call, which returns its status first."""
    if result[0]:
        raise RuntimeError(f"CUDA reported {result[0].name}.")
    return result[1] if len(result) == 2 else result[1:]


@cache
def nvrtc_version() -> tuple[int, int]:
    """Raises ImportError or RuntimeError where NVRTC is not to be found."""
    from cuda.bindings import nvrtc

    return checked(nvrtc.nvrtcVersion())


@cache
def sources_of(folder: Path) -> dict[str, bytes]:
    paths = ((root, path) for root in (SOURCES, folder) for path in sorted(root.rglob("*.cu*")))
    return {path.relative_to(root).as_posix(): path.read_bytes() for root, path in paths}


def compile_variant(variant: Variant) -> tuple[bytes, str]:
    """The cubin, and the compiler's report of registers and spills. The disk cache has no part in this."""
    from cuda.bindings import nvrtc

    name, sources = f"{variant.kernel}.cu", sources_of(variant.folder)
    headers = [header for header in sources if header.endswith(".cuh")]
    texts, names = [sources[header] for header in headers], [header.encode() for header in headers]
    program = checked(nvrtc.nvrtcCreateProgram(sources[name], name.encode(), len(headers), texts, names))
    try:
        options = [option.encode() for option in (f"-arch={variant.arch}", *OPTIONS, *variant.flags)]
        failed = nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode(errors="replace")
        if failed:
            raise RuntimeError(f"NVRTC {nvrtc_version()} could not compile {variant}:\n{report}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_directory() -> Path:
    if chosen := os.environ.get("MIXED_MLA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "mixed-mla")


def _store(path: Path, content: bytes) -> None:
    """Other processes see the whole file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def cubin(variant: Variant) -> bytes:
    """A file starts with the digest of its key and cubin. A damaged one is replaced, if that is allowed."""
    inputs = variant[1:], OPTIONS, nvrtc_version(), sources_of(variant.folder)
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    path = cache_directory() / f"{variant.kernel}-{key[:32]}.bin"

    def digest(binary: bytes) -> bytes:
        return hashlib.sha256(key.encode() + binary).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:DIGEST_BYTES] == digest(stored[DIGEST_BYTES:]):
            return stored[DIGEST_BYTES:]
    binary, report = compile_variant(variant)
    if SLOWED in report:  # not stored, so that every process says so
        message = (
            f"NVRTC {nvrtc_version()} made a slow kernel of {variant}. Ours are tuned with 13.0.\n{report}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return binary
    with contextlib.suppress(OSError):
        _store(path, digest(binary) + binary)
    return binary
