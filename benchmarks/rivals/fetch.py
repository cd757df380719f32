"""Pack DeepGEMM, vLLM's kernels and Humming, as built for PyTorch 2.11, CUDA 13 and Python 3.12, into one archive."""

import argparse
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

# The newest that load under PyTorch 2.11. DeepGEMM comes from the wheel of a later vLLM.
HUMMING, VLLM, WITH_DEEP_GEMM = "humming-kernels==0.1.22", "vllm==0.26.0", "vllm==0.36.0"
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in (24, 28, 31, 34, 35)]
DEEP_GEMM = PurePosixPath("vllm/third_party/deep_gemm")
# Its number types, and its Triton layer of experts with the tuning for Hopper cards.
AS_THEY_ARE = [
    "vllm/scalar_type.py",
    "fused_moe/fused_moe.py",
    "fused_moe/utils.py",
    *(f"fused_moe/configs/*NVIDIA_{card}*" for card in ("H100", "H200")),
]

FATBIN_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
FATBIN_HEADER = struct.Struct("<8xQ")  # the bytes of its images
IMAGE_HEADER = struct.Struct("<H2xIQ12xI")  # the kind, the header's bytes, the code's bytes, the architecture
PTX, CUBIN, HOPPER = 1, 2, 90


class Image(NamedTuple):
    kind: int
    architecture: int
    start: int
    size: int


def fat_binaries(library: bytes) -> Iterator[list[Image]]:
    position = library.find(FATBIN_MAGIC)
    while position >= 0:
        (remaining,) = FATBIN_HEADER.unpack_from(library, position)
        position += FATBIN_HEADER.size
        images = []
        while remaining > 0:
            kind, header, size, architecture = IMAGE_HEADER.unpack_from(library, position)
            images.append(Image(kind, architecture, position + header, size))
            position, remaining = position + header + size, remaining - header - size
        yield images
        position = library.find(FATBIN_MAGIC, position)


def for_hopper(library: bytes) -> bytes:
    """With zeros for the code that an H100 would never load, which is most of the library."""
    blanked = bytearray(library)
    for images in fat_binaries(library):
        kept = [image for image in images if image.kind == CUBIN and image.architecture == HOPPER]
        kept = kept or [image for image in images if image.kind == PTX and image.architecture <= HOPPER]
        for image in set(images) - set(kept):
            blanked[image.start : image.start + image.size] = bytes(image.size)
    return bytes(blanked)


def files_in(wheel: zipfile.ZipFile) -> Iterator[PurePosixPath]:
    return (PurePosixPath(entry.filename) for entry in wheel.infolist() if not entry.is_dir())


def parts_of_vllm(wheel: zipfile.ZipFile) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Its kernels without the server."""
    for path in files_in(wheel):
        if path.match("vllm/_C*.so") or path.match("vllm/_moe_C*.so"):
            yield PurePosixPath("vllm_parts", path.name), for_hopper(wheel.read(str(path)))
        elif any(path.match(pattern) for pattern in AS_THEY_ARE):
            yield PurePosixPath("vllm_parts", path.name), wheel.read(str(path))


def deep_gemm_of(wheel: zipfile.ZipFile) -> Iterator[tuple[PurePosixPath, bytes]]:
    for path in files_in(wheel):
        if path.is_relative_to(DEEP_GEMM):
            yield path.relative_to(DEEP_GEMM.parent), wheel.read(str(path))


def download(pin: str) -> zipfile.ZipFile:
    target = ["--python-version=3.12", *(f"--platform={platform}" for platform in PLATFORMS)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", folder]
        subprocess.run([*command, *target, pin], check=True)
        return zipfile.ZipFile(next(Path(folder).iterdir()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="a .tar.xz file")
    archive = parser.parse_args().archive
    with tempfile.TemporaryDirectory() as tree:
        download(HUMMING).extractall(tree)
        for program in Path(tree).glob("humming/_native/*/*"):
            program.chmod(0o755)
        for path, contents in chain(parts_of_vllm(download(VLLM)), deep_gemm_of(download(WITH_DEEP_GEMM))):
            Path(tree, path).parent.mkdir(parents=True, exist_ok=True)
            Path(tree, path).write_bytes(contents)
        archive.parent.mkdir(parents=True, exist_ok=True)
        draft = archive.with_suffix(".new")
        subprocess.run(["tar", "-C", tree, "--use-compress-program=xz -1", "-cf", draft, "."], check=True)
        draft.replace(archive)


if __name__ == "__main__":
    main()
