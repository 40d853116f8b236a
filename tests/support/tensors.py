"""Watches the tensors that code makes and reads."""

import traceback

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Shapes(TorchDispatchMode):
    """Collects the shape of every result, in the backward pass too."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.seen |= {tuple(one.shape) for one in tree_leaves(result) if isinstance(one, torch.Tensor)}
        return result


_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_SHAPED_BY_VALUES = {"nonzero", "masked_select", "unique", "repeat_interleave", "bincount", "equal", "allclose"}


class HostReads(TorchFunctionMode):
    """Collects the file and line of every call at which a GPU's host would wait for a tensor's values."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        indices = tree_leaves(arguments[1]) if name in ("__getitem__", "__setitem__") else ()
        if name in _READS | _SHAPED_BY_VALUES or any(getattr(one, "dtype", None) == torch.bool for one in indices):
            frame = next(one for one in reversed(traceback.extract_stack()[:-1]) if "/torch/" not in one.filename)
            self.places.append(f"{frame.filename}:{frame.lineno}")
        return function(*arguments, **keywords or {})
