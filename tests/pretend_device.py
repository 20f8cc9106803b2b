"""A GPU made of CPU tensors. They report another device, and break where that device's rules would break them."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# These may be given tensors of several devices.
MIXING = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}
INDEXING = {"__getitem__", "__setitem__"}
# Each makes the host wait for the device.
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "nonzero", "masked_select"}
MPS_LACKS = {"special_log_ndtr", "linalg_eigh", "linalg_eigvalsh", "linalg_svd"}
RealGenerator, real_autocast = torch.Generator, torch.autocast
real_grouping = torch._C._group_tensors_by_device_and_dtype


def storage(tensor):
    return torch.func.debug_unwrap(tensor).untyped_storage()


def place(tensor):
    return tensor.device if tensor.is_meta or tensor.is_mkldnn else getattr(storage(tensor), "pretend", CPU)


class PretendDevice(TorchFunctionMode):
    def __init__(self, kind, count=1, bf16=True, name="Pretend GPU", capability=(7, 5)):
        super().__init__()
        self.kind, self.count, self.bf16 = kind, count, bf16
        self.name, self.capability = name, capability
        self.current = 0
        self.started = set()
        """The indices of the devices that anything has touched."""
        self.reads = []
        self.operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, args, kwargs)
        if name == "pin_memory":
            self.started.add(self.current)
            return args[0].clone()
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        device = self.common_device(name, tensors)
        if kwargs.get("device") is not None:
            device = self.full_name(kwargs["device"])
            kwargs["device"] = CPU if device.type == self.kind else device
        self.check(name, device, tensors, kwargs)
        result = function(*args, **kwargs)
        if name == "as_tensor" and place(result) != device:
            result = result.clone()
        if device.type == self.kind and name not in ("numpy", *MIXING):
            self.operations += 1
            for leaf in tree_leaves(result):
                self.mark(leaf, device)
        return result

    def attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name == "device":
            return place(tensor)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return place(tensor).type == name.removeprefix("is_")
        value = getter(tensor)
        return self.mark(value, place(tensor)) if name == "grad" else value

    def move(self, name, args, kwargs):
        tensor, *rest = args
        copy = kwargs.pop("copy", False)
        if rest and isinstance(rest[0], torch.Tensor):
            device, dtype, layout = place(rest[0]), rest[0].dtype, None
        elif name == "to":
            device, dtype, _, layout = torch._C._nn._parse_to(*rest, **kwargs)
        else:
            device, dtype, layout = name, None, None
        device = place(tensor) if device is None else self.full_name(device)
        moves = device != place(tensor)
        if moves and device == CPU:
            self.reads.append(name)
        real = device if device.type == "meta" else tensor.device
        result = tensor.to(real, dtype, copy=copy or moves, memory_format=layout or torch.preserve_format)
        return self.mark(result, device)

    def common_device(self, name, tensors):
        if name in MIXING:
            return place(tensors[0])
        if name in INDEXING:  # A CPU index serves any tensor.
            tensors = tensors[:1] + [index for index in tensors[1:] if place(index) != CPU or index.is_floating_point()]
        places = {place(tensor) for tensor in tensors if tensor.ndim or place(tensor) != CPU}
        if len(places) > 1:
            raise RuntimeError(f"{name} expected all tensors on one device, and found {places}.")
        return places.pop() if places else CPU

    def check(self, name, device, tensors, kwargs):
        generator = kwargs.get("generator")
        if generator is not None and generator.device.type != device.type:
            raise RuntimeError(f"{name} expected a {device.type} generator, and found a {generator.device.type} one.")
        if device.type != self.kind:
            return
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError(f"Cannot convert a {device} tensor to numpy.")
        is_masking = name in INDEXING and any(index.dtype == torch.bool for index in tensors[1:])
        if name in READS or name == "numpy" or is_masking:
            self.reads.append(name)
        if self.kind == "mps" and name in MPS_LACKS:
            raise NotImplementedError(f"{name} is not implemented for MPS.")
        for tensor in tensors:
            self.check_type(tensor)

    def check_type(self, tensor):
        if self.kind == "mps" and tensor.dtype == torch.float64:
            raise TypeError("MPS has no float64.")

    def mark(self, value, device):
        if isinstance(value, torch.Tensor) and device.type == self.kind:
            self.check_type(value)
            self.started.add(device.index)
            storage(value).pretend = device
        return value

    def full_name(self, device):
        device = torch.device(device)
        return torch.device(self.kind, self.current) if device == torch.device(self.kind) else device

    @contextmanager
    def device_index(self, index):
        before = self.current
        self.current = before if index is None else index
        try:
            yield
        finally:
            self.current = before

    def install(self, monkeypatch):
        """Make the rest of torch see the device too."""
        mode, module = self, getattr(torch, self.kind)

        class Generator(RealGenerator):
            def __new__(cls, device="cpu"):
                return RealGenerator.__new__(cls)

            def __init__(self, device="cpu"):
                self.pretend = mode.full_name(device)

            device = property(lambda self: self.pretend)

        def grouped(lists, *options):
            groups = real_grouping(lists, *options)
            return {(place(group[0][0][0]), dtype): group for (_, dtype), group in groups.items()}

        def on_current_device(answer):
            return lambda *_, **__: (self.started.add(self.current), answer)[1]

        for target, name, value in [
            (torch, "Generator", Generator),
            (torch, "autocast", lambda _, *args, **kwargs: real_autocast("cpu", *args, **kwargs)),
            (torch._C, "_group_tensors_by_device_and_dtype", grouped),
            (torch.accelerator, "current_accelerator", lambda check_available=False: torch.device(self.kind)),
            (torch.accelerator, "device_count", lambda: self.count),
            (torch.accelerator, "current_device_index", lambda: self.current),
            (torch.accelerator, "current_stream", lambda *_: SimpleNamespace(is_capturing=lambda: False)),
            (torch.accelerator, "device_index", self.device_index),
            (torch.cuda, "is_bf16_supported", on_current_device(self.bf16)),
            (torch.cuda, "get_device_name", lambda _: self.name),
            (torch.cuda, "get_device_capability", lambda _: self.capability),
            (module, "manual_seed", on_current_device(None)),
            (module, "get_rng_state", lambda _: None),
            (module, "set_rng_state", lambda *_: None),
        ]:
            monkeypatch.setattr(target, name, value)
        monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
        return self
