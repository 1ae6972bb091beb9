"""Give a CPU rank the limited memory of a card."""

from wan_sp.sp_backend.memory import DeviceMemory


def limit(patch, size):
    """From now on each device has this many bytes."""
    patch.setattr(
        DeviceMemory, "free_bytes", lambda x: size - sum(each.resident_bytes for each in x.evictables)
    )
