"""A fake accelerator that computes on the CPU, but enforces the restrictions of a real device.

Its tensors cannot be combined with CPU tensors, converted to NumPy or, as on MPS, hold float64. It records each
operation that would make the host wait for a real device. torch cannot unregister a backend, so import this module only
in a dedicated process.
"""

from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
DEVICE_TYPE = "fake"
TRANSFER_OPERATORS = {aten._to_copy, aten.copy_}
# These accept CPU indices for a tensor on the device.
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNCHRONIZING_OPERATORS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal}

synchronizations = []


class FakeBackendModule(backend_registration._DummyBackendModule):
    """The device module. The device uses the CPU's random number generator."""

    manual_seed = staticmethod(torch.default_generator.manual_seed)

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, FakeBackendModule())
DEVICE = torch.device(DEVICE_TYPE, 0)


class FakeDeviceTensor(torch.Tensor):
    """A tensor on the fake device, which wraps `cpu_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        if cpu_tensor.dtype == torch.float64:
            raise TypeError("The fake device does not support float64.")
        layout = (cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset())
        wrapper = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=cpu_tensor.dtype, device=DEVICE)
        wrapper.cpu_tensor = cpu_tensor
        return wrapper

    def untyped_storage(self):
        return self.cpu_tensor.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        clone = self.detach().clone()
        return torch.nn.Parameter(clone, self.requires_grad) if isinstance(self, torch.nn.Parameter) else clone

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch_operator(func, args, kwargs or {})


class FakeDeviceMode(TorchDispatchMode):
    """Also intercepts factory functions, which have no tensor argument to dispatch on."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch_operator(func, args, kwargs or {})


def dispatch_operator(operator, args, kwargs):
    """Check an operator's devices, run it on the CPU, and wrap the result if it belongs on the fake device."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    packet = operator.overloadpacket
    target_device = kwargs.get("device")
    has_device_input = any(map(is_on_device, tensors))
    has_cpu_input = any(not is_on_device(tensor) and tensor.ndim for tensor in tensors)  # CPU scalars are allowed.
    if has_device_input and has_cpu_input:
        is_indexing = packet in INDEXING_OPERATORS and is_on_device(tensors[0])
        if packet not in TRANSFER_OPERATORS and not is_indexing:
            raise RuntimeError(f"{operator} got tensors on two devices.")
    generator_device = getattr(kwargs.get("generator"), "device", DEVICE)
    if generator_device != DEVICE and (has_device_input or target_device == DEVICE):
        raise RuntimeError(f"{operator} got a CPU generator.")

    if target_device:
        has_device_output = target_device.type == DEVICE_TYPE
    elif packet == aten.copy_:
        has_device_output = is_on_device(tensors[0])
    else:
        has_device_output = has_device_input
    is_mask_indexing = packet == aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    if has_device_input and (packet in SYNCHRONIZING_OPERATORS or is_mask_indexing or not has_device_output):
        synchronizations.append(operator)

    cpu_args, cpu_kwargs = tree_map_only(FakeDeviceTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs))
    if target_device:
        cpu_kwargs["device"] = "cpu"
    result = operator(*cpu_args, **cpu_kwargs)
    if not has_device_output:
        return result
    result = tree_map_only(torch.Tensor, FakeDeviceTensor, result)
    if has_device_input and not has_cpu_input:
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return restore_input_wrappers(result, tensors)


def is_on_device(value):
    return isinstance(value, FakeDeviceTensor)


def restore_input_wrappers(result, inputs):
    """Make an in-place operator return the same wrapper object that it received."""
    wrappers = {id(tensor.cpu_tensor): tensor for tensor in inputs if is_on_device(tensor)}
    return tree_map(lambda leaf: wrappers.get(id(leaf.cpu_tensor), leaf) if is_on_device(leaf) else leaf, result)


def run_kernel(operator, *args, **kwargs):
    return dispatch_operator(operator, args, kwargs)


# `torch.tensor` bypasses dispatch modes, so the operators that it calls need kernels.
library = torch.library.Library("aten", "IMPL")
library.impl("empty.memory_format", partial(run_kernel, aten.empty.memory_format), "PrivateUse1")
library.impl("empty_strided", partial(run_kernel, aten.empty_strided.default), "PrivateUse1")
library.impl("_copy_from", lambda source, target, *_: run_kernel(aten.copy_.default, target, source), "PrivateUse1")
torch.autograd.set_multithreading_enabled(False)
