"""What a build may use of the previous one, and whether it should append to its data file."""

from collections import Counter
from collections.abc import Collection
from operator import attrgetter
from pathlib import Path

from streampack.core.blobs import Blob
from streampack.core.errors import PackError
from streampack.core.options import Options
from streampack.engine.checking import StoredPack, intact_containers
from streampack.engine.items import Item
from streampack.engine.workers import Workers
from streampack.pack import manifest as manifests
from streampack.pack.datafile import MARK_SIZE
from streampack.pack.folder import can_append
from streampack.pack.journal import Journal
from streampack.pack.ownership import Ownership
from streampack.pack.stamps import Stamps

DEAD_ALLOWANCE = 256 << 20
# However small they are, each stays in the manifest and in every build's memory.
DEAD_EXTENTS_ALLOWED = 50_000


def intact_pack(owned: Ownership, stamps: Stamps, workers: Workers, notes: list[str]) -> StoredPack | None:
    """The previous pack, if its bytes can be trusted. If its stamp does not show that, they are read."""
    if owned.previous is None:
        if owned.manifest_name in owned.names:
            notes.append(f"{owned.folder / owned.manifest_name} was damaged; building everything again")
        return None
    if not manifests.has_data_file(owned.previous):
        return StoredPack(owned.previous, check_containers(owned, owned.recorded, workers))
    try:
        pack = StoredPack.open(owned.folder, owned.previous)
        faults = (
            [] if stamps.output_unchanged(owned.folder, owned.previous.data_file) else pack.faults(workers)
        )
    except PackError as error:
        faults = [str(error)]
    if faults:
        notes.append(f"{faults[0]}; building everything again")
        return None
    return pack


def check_containers(owned: Ownership, names: Collection[str], workers: Workers) -> dict[int, Blob]:
    """Those of the previous build's containers that are intact, by number. `owned` learns which they are."""
    previous = owned.previous
    if not previous or manifests.has_data_file(previous):
        return {}
    known = {name for name in names if name in owned.checksums and owned.is_as_recorded(name)}
    intact = intact_containers(owned.folder, previous, owned.names.intersection(names), workers, known)
    owned.checksums |= {previous.files[number].name: previous.files[number].checksum for number in intact}
    return intact


def reason_to_compact(
    old: StoredPack, items: list[Item], options: Options, journal: Journal, max_bytes: int | None
) -> str | None:
    """Why the live extents have to move to a new data file, if they do. It may not outgrow `max_bytes`."""
    if not manifests.has_data_file(old.manifest):
        return "the last target had none"
    before, now = manifests.options_of(old.manifest), options.for_output()
    if before["align"] != now["align"]:
        return "the alignment changed"

    def padded(length: int) -> int:
        return -(-length // options.align) * options.align

    stored = old.numbers()
    numbers = [stored.get(item.key, -1) for item in items]
    missing = [item for item, number in zip(items, numbers, strict=True) if number < 0]
    reused = set(numbers) - {-1}
    lengths = Counter(map(attrgetter("length"), map(old.manifest.extents.__getitem__, reused)))
    live = sum(padded(length) * count for length, count in lengths.items())
    # Excluded tensors must not ship as dead bytes.
    if any(before[name] != now[name] for name in ("include", "exclude")) and len(reused) < len(stored):
        return "the tensor selection changed"
    new = {item.probe: padded(item.tensor.nbytes) for item in missing}
    if new and not can_append(Path(old.files[0].path)):
        return "the data file is linked or read-only"
    size = journal.unfinished_start(Path(old.files[0].path)) or old.files[0].size
    # Lookalikes share a probe, and may each need an extent.
    growth = sum(padded(item.tensor.nbytes) for item in missing) + options.align
    if max_bytes and size + growth + MARK_SIZE > max_bytes and size > live + MARK_SIZE:
        return "dead bytes would pass the limit of the target's runtime"
    dead = size - MARK_SIZE - live
    if not options.no_compact and dead > max(live + sum(new.values()), DEAD_ALLOWANCE):
        return "dead bytes outweigh live ones"
    if not options.no_compact and len(stored) - len(reused) > max(len(items), DEAD_EXTENTS_ALLOWED):
        return "dead extents outnumber live ones"
    return None
