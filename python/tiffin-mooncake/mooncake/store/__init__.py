"""Mooncake Store's API, served by Tiffin. docs/guides/mooncake.md lists the differences."""

from tiffin_mooncake import _native
from tiffin_mooncake.client.allocator import MooncakeHostMemAllocator
from tiffin_mooncake.client.numa import bind_to_numa_node
from tiffin_mooncake.client.store import MooncakeDistributedStore

BufferHandle = _native.BufferHandle
Descriptor = _native.Descriptor
MemoryDescriptor = _native.MemoryDescriptor
ObjectDataType = _native.ObjectDataType
ReplicaDescriptor = _native.ReplicaDescriptor
ReplicaStatus = _native.ReplicaStatus
ReplicateConfig = _native.ReplicateConfig
SoftPinAction = _native.SoftPinAction
globals().update(ObjectDataType.__members__, **ReplicaStatus.__members__)

__all__ = [
    "BufferHandle",
    "Descriptor",
    "MemoryDescriptor",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ReplicaDescriptor",
    "ReplicaStatus",
    "ReplicateConfig",
    "SoftPinAction",
    "bind_to_numa_node",
]
