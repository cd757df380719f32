"""What must be known of DTensor without importing it, which takes a second."""

from typing import Any


def is_dtensor(value: object) -> bool:
    """For a tensor, or for its class."""
    return hasattr(value, "device_mesh")


def local_part(tensor: Any) -> Any:
    return tensor.to_local() if is_dtensor(tensor) else tensor
