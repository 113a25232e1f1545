"""The limits of a GPU, and those of each GPU that the kernels are built for."""

from typing import NamedTuple


class DeviceInfo(NamedTuple):
    arch: str  # "sm_90", "gfx942" or "interpreter"
    sm_count: int
    shared_bytes: int  # per block
    name: str = ""  # empty for an offline target
    real_arch: str = ""  # of the newer GPU that runs its PTX, under emulation

    @property
    def capability(self) -> int:
        """Returns the compute capability, such as 90 for sm_90, or 0 if this is not an NVIDIA GPU."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def has_little_shared_memory(self) -> bool:
        """Returns whether a block gets 99 KiB or less, as on sm_86, sm_89, sm_120 and gfx942."""
        return self.shared_bytes < 112 << 10

    @property
    def tensor_columns(self) -> int:
        """Returns the columns of tensor memory, which holds the accumulators of tiles with 64 rows and 4 or 8 warps.

        An fp32 dot takes five accumulators there: see `device.exact_dot_precision`.
        """
        return 512 if 100 <= self.capability < 120 else 0


TARGETS = {
    device.arch: device
    for device in (
        DeviceInfo("sm_80", 108, 166_912),
        DeviceInfo("sm_89", 128, 101_376),
        DeviceInfo("sm_90", 132, 232_448),
        DeviceInfo("sm_100", 148, 232_448),
        DeviceInfo("sm_120", 170, 101_376),
        DeviceInfo("gfx942", 304, 65_536),
    )
}
