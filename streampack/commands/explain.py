"""--explain: one reason for each thing that was rebuilt."""

from streampack.commands.comparison import Entry, how_changed
from streampack.commands.describe import Description
from streampack.commands.reports import Reason
from streampack.core.options import Options
from streampack.engine.items import Item
from streampack.pack.commit import Changes
from streampack.pack.manifest_pb2 import Manifest, Tensor


def explain(
    items: list[Item], description: Description, old: Manifest | None, changes: Changes, options: Options
) -> list[Reason]:
    before = {tensor.name: tensor for tensor in old.tensors} if old else {}

    def why(item: Item) -> str:
        if old is None:
            return "no earlier build to reuse" if options.incremental else "full build, without --incremental"
        earlier = before.get(description.stored_name(item.name))
        return _difference(item, earlier, old) if earlier else "new tensor"

    return [
        *(Reason(kind="tensor", name=item.name, reason=why(item)) for item in items if item.converted),
        *(Reason(kind="file", name=name, reason=reason) for name, reason in changes.written.items()),
        *(Reason(kind="file", name=name, reason="removed: no longer used") for name in changes.removed),
    ]


def _difference(item: Item, before: Tensor, old: Manifest) -> str:
    extent = old.extents[before.extent]
    if extent.key == item.key:
        return "its file was missing or edited"
    return how_changed(
        Entry(before.fingerprint, extent.dtype, tuple(extent.shape)),
        Entry(item.fingerprint, item.tensor.dtype.name, item.tensor.shape),
    )
