"""A fake GPU: "meta" tensors that hold real values and, like CUDA tensors, cannot be mixed with
host tensors or converted to NumPy. It counts uploads and synchronizations."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
META = torch.device("meta")
MIXED_DEVICE_OPERATORS = {
    aten.copy_,
    aten.index,
    aten.index_put,
    aten.index_put_,
    aten._index_put_impl_,
}


def _view(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


class FakeDevice(TorchDispatchMode):
    sync_count = upload_count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords, originals, storages = dict(keywords or {}), {}, {}
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)]
        is_on_device = any(x.is_meta for x in tensors)
        if operator.namespace == "khop" and is_on_device:
            with self:  # Its torch backend runs on this device too.
                key = torch._C.DispatchKey.CompositeExplicitAutograd
                return operator._op_dk(key, *arguments, **keywords)
        if not is_on_device and keywords.get("device") != META:
            return operator(*arguments, **keywords)
        with self:
            if (result := operator.decompose(*arguments, **keywords)) is not NotImplemented:
                return result
        if is_on_device and any(x.is_cpu and x.ndim for x in tensors):
            is_indexed = operator.overloadpacket is aten.copy_ or arguments[0].is_meta
            assert operator.overloadpacket in MIXED_DEVICE_OPERATORS and is_indexed, (
                f"{operator} mixes devices"
            )
        stays_on_device = (keywords.get("device") or META) == META
        self.upload_count += stays_on_device and any(x.is_cpu and x.ndim for x in tensors)
        if "device" in keywords:
            keywords["device"] = torch.device("cpu")
        self.sync_count += not stays_on_device or operator.overloadpacket in (
            aten._local_scalar_dense,
            aten.nonzero,
        )

        def unwrap(x):
            if not x.is_meta:
                originals[id(x)] = x
                return x
            storage = x.untyped_storage()
            values = _view(storage.values, x)
            storages[storage.values._cdata], originals[id(values)] = storage, x
            return values

        def wrap(values):
            if id(values) in originals:
                return originals[id(values)]
            real_storage = values.untyped_storage()
            if real_storage._cdata not in storages:
                storages[real_storage._cdata] = torch.UntypedStorage(
                    real_storage.nbytes(), device=META
                )
                storages[real_storage._cdata].values = real_storage
            return _view(storages[real_storage._cdata], values)

        arguments, keywords = tree_map_only(Tensor, unwrap, (arguments, keywords))
        result = operator(*arguments, **keywords)
        return tree_map_only(Tensor, wrap, result) if stays_on_device else result
