"""Builds the host library against the installed PyTorch. Kernels are embedded as text and compiled on first use."""

import os
import re
import sys
from pathlib import Path

from setuptools import setup

try:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension
except ImportError as error:
    raise SystemExit(
        "torch_gemm builds against the PyTorch that it will run with. "
        "Install PyTorch, then run pip install --no-build-isolation."
    ) from error

CSRC = Path("csrc")
BUILT_FOR = "built_for.txt"
OLDEST_TORCH = "2.11.0a0"  # as NVIDIA's containers report 2.11


def find_cuda_file(name: str, *folders: str) -> Path:
    """A file from the CUDA packages that pip or conda installs with PyTorch, or else from a toolkit."""
    packages = [root for entry in sys.path for root in sorted(Path(entry).glob("nvidia/*"), reverse=True)]
    for root in [*packages, Path(sys.prefix), Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]:
        for folder in folders:
            for path in [root / folder / name, *root.glob(f"targets/*-linux/{folder}/{name}")]:
                if path.exists():
                    return path.absolute()
    raise SystemExit(f"torch_gemm needs {name}, from PyTorch's CUDA packages or from a toolkit at CUDA_HOME.")


def with_includes(header: Path) -> set[Path]:
    names = re.findall(r'^#include "(.*)"', header.read_text(encoding="utf-8"), re.MULTILINE)
    return {header}.union(*(with_includes(CSRC / name) for name in names))


def embedded_headers_source() -> str:
    headers = sorted({header for kernel in CSRC.rglob("*.cuh") for header in with_includes(kernel)})
    entries = "".join(
        f'{{"{path.relative_to(CSRC).as_posix()}", R"tgemm({path.read_text(encoding="utf-8")})tgemm"}},\n'
        for path in headers
    )
    return (
        '#include "jit/compiler.h"\n'
        "std::span<const tgemm::Header> tgemm::embedded_headers() {\n"
        f"static const Header headers[] = {{\n{entries}}};\nreturn headers;\n}}\n"
    )


class BuildLibrary(BuildExtension):
    def build_extensions(self) -> None:
        if torch.__version__ < OLDEST_TORCH:
            raise SystemExit(f"torch_gemm needs PyTorch 2.11 or later, and this is {torch.__version__}.")
        if torch.version.cuda is None:
            raise SystemExit(f"torch_gemm needs a CUDA build of PyTorch, and {torch.__version__} is not one.")
        nvrtc = find_cuda_file(f"libnvrtc.so.{torch.version.cuda.split('.')[0]}", "lib", "lib64")
        embedded = Path(self.build_temp) / "embedded_headers.cpp"
        embedded.parent.mkdir(parents=True, exist_ok=True)
        embedded.write_text(embedded_headers_source(), encoding="utf-8")

        (library,) = self.extensions
        library.sources.append(str(embedded))
        library.include_dirs += [str(find_cuda_file(name, "include").parent) for name in ("cuda.h", "nvrtc.h")]
        # A new PyTorch at the same path then changes every command line, so that no object file is kept.
        library.define_macros.append(("TGEMM_TORCH", torch.__version__.encode().hex()))
        library.extra_link_args += [str(nvrtc), f"-Wl,-rpath,{nvrtc.parent}"]
        self.force = True  # ninja knows what is stale
        super().build_extensions()

    def run(self) -> None:
        super().run()
        Path(self.get_ext_fullpath("torch_gemm._C")).with_name(BUILT_FOR).write_text(torch.__version__)


setup(
    ext_modules=[
        CppExtension(
            "torch_gemm._C",
            sorted(str(path) for path in CSRC.rglob("*.cpp")),
            include_dirs=[str(CSRC.absolute())],
            define_macros=[("USE_CUDA", None)],
            libraries=["torch_cuda"],
            extra_compile_args=["-std=c++20", "-O2", "-g0", "-fvisibility=hidden"],
            # CMake links a library by its path only if it has a soname.
            extra_link_args=["-Wl,-soname,_C.abi3.so"],
            # The library calls no Python, so one binary serves every version.
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
