"""The GPU, the dtype and the matmul precision that kernels are generated for."""

import re
from typing import Literal, NamedTuple

# The input precision of a `dot`. `half` rounds its operands to the 16-bit dtype of the data.
Precision = Literal["ieee", "tf32x3", "tf32", "half"]

# The maximum KiB of shared memory for a program, and the multiprocessor count.
_CHIPS = {
    "80": (163, 108),  # A100
    "86": (99, 82),  # RTX 3090
    "89": (99, 128),  # RTX 4090
    "90": (227, 132),  # H100
    "100": (227, 148),  # B200
    "120": (99, 170),  # RTX 5090
    "gfx942": (64, 304),  # MI300X
}
_DEFAULT_CHIP = (64, 64)


class GpuTarget(NamedTuple):
    """`arch` is a compute capability such as "90", or a name such as "gfx942". `dtype` is torch's name."""

    backend: str
    arch: str
    dtype: str
    precision: Precision
    warp_size: int
    shared_memory: int
    multiprocessor_count: int

    @staticmethod
    def parse(text: str, dtype: str = "float32", tf32: bool = False) -> "GpuTarget":
        """Parse "cuda:90" or "hip:gfx942". `tf32` is whether the user has enabled TF32."""
        if not re.fullmatch(r"cuda:[1-9][0-9]{1,2}|hip:gfx[0-9]{1,2}[0-9a-f]{2}", text):
            raise ValueError(f"invalid GPU target {text!r}; expected a name such as cuda:90 or hip:gfx942")
        backend, arch = text.split(":")
        precision: Precision = "ieee"
        if dtype in ("float16", "bfloat16"):
            precision = "half"
        elif dtype == "float32" and backend == "cuda" and int(arch) >= 80:
            precision = "tf32" if tf32 else "tf32x3"
        elif dtype == "float32" and arch == "gfx942" and tf32:
            precision = "tf32"
        shared_kib, multiprocessor_count = _CHIPS.get(arch, _DEFAULT_CHIP)
        warp_size = 64 if arch.startswith("gfx9") else 32
        return GpuTarget(backend, arch, dtype, precision, warp_size, shared_kib * 1024, multiprocessor_count)

    def __str__(self) -> str:
        return f"{self.backend}:{self.arch}"

    @property
    def double(self) -> bool:
        return self.dtype == "float64"
