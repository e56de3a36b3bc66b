"""A series of looks, and each owner's growth over them."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import structs

from cofcallbacks.devices.memory import MemoryReading
from cofcallbacks.probes.holders.look import Grown, Look, look
from cofcallbacks.probes.holders.names import name_of
from cofcallbacks.probes.holders.roots import Root
from cofcallbacks.schema import MIB
from cofcallbacks.schema.holders import Holder

_RISE_BYTES = 16 * MIB
_HOLDERS_MOST = 6
_PARTS_MOST = 4
# Logs and histories grow in every run. Less than this is not worth a name.
_GAIN_LEAST_BYTES = MIB / 8
_EVEN_LOOKS = 3
_WHEN_SURE = 32


class Ledger:
    """`device_kind` is None where the readings are the host's."""

    def __init__(self, device_kind: str | None) -> None:
        self._device_kind = device_kind
        self.looks = 0
        self.last: Look | None = None
        self.holders: dict[str, Holder] = {}
        # Of each holder, the part that grew most.
        self.largest: dict[str, Grown] = {}
        self._at_last_look: MemoryReading | None = None
        self._lowest: MemoryReading | None = None

    @property
    def is_sure(self) -> bool:
        """One holder has grown again and again, and by as much as the process."""
        return any(
            holder.times > 1 and holder.grew_last_time and (holder.explains(True) or holder.explains(False))
            for holder in self.holders.values()
        )

    def has_risen(self, reading: MemoryReading, share: float = 1.0) -> bool:
        """Since the last look. Later looks take ever more, so that a long run has few."""
        low = self._lowest = lowest([self._lowest or reading, reading])
        rise_bytes: float = _RISE_BYTES * share * 2 ** max(0, self.looks - _EVEN_LOOKS)
        rise_bytes *= _WHEN_SURE if self.is_sure else 1
        # Python's small objects show only in the resident size, which also wanders by itself.
        return max(reading.ma_bytes - low.ma_bytes, (reading.rss_bytes - low.rss_bytes) / 2) >= rise_bytes

    def begin_anew(self) -> None:
        self.last = self._lowest = self._at_last_look = None

    def look(self, starts: Iterable[Root], reading: MemoryReading, step: int) -> None:
        was, self._at_last_look, self._lowest = self._at_last_look, reading, reading
        self.last = look(starts, self.last, self._device_kind)
        self.looks += 1
        if was is None:
            return
        by_owner: dict[str, list[Grown]] = defaultdict(list)
        for grown in sorted(self.last.grown, key=lambda grown: -sum(grown.weight)):
            by_owner[name_of(grown.link).owner].append(grown)
        for holder in self.holders.values():
            holder.grew_last_time = False
        for owner, parts in by_owner.items():
            if sum(sum(part.weight) for part in parts) >= _GAIN_LEAST_BYTES or any(p.keeps_graphs for p in parts):
                self._note(self.holders.setdefault(owner, Holder(owner)), parts, step)
                self._note_process(self.holders[owner], was, reading)

    def worst(self) -> tuple[Holder, ...]:
        """Copies, since the writer's thread reads them."""
        by_size = sorted(self.holders.values(), key=lambda holder: -holder.host_bytes - holder.device_bytes)
        graphs = [holder for holder in by_size[_HOLDERS_MOST:] if holder.keeps_graphs]
        return tuple(map(structs.replace, by_size[:_HOLDERS_MOST] + graphs[:_HOLDERS_MOST]))

    def _note(self, holder: Holder, parts: list[Grown], step: int) -> None:
        names = [name_of(part.link) for part in parts]
        largest = self.largest[holder.owner] = parts[0]
        holder.parts = tuple(sorted(list(dict.fromkeys(name.part for name in names if name.part))[:_PARTS_MOST]))
        holder.step, holder.items, holder.items_most = step, largest.items, largest.items_most
        holder.times, holder.grew_last_time, holder.is_metric = holder.times + 1, True, names[0].is_metric
        holder.item_bytes = int(sum(largest.weight) / largest.added)
        holder.host_bytes += int(sum(part.weight.host_bytes for part in parts))
        holder.device_bytes += int(sum(part.weight.device_bytes for part in parts))
        holder.keeps_graphs = any(part.keeps_graphs for part in parts)

    def _note_process(self, holder: Holder, was: MemoryReading, now: MemoryReading) -> None:
        allocated_bytes, resident_bytes = max(0, now.ma_bytes - was.ma_bytes), max(0, now.rss_bytes - was.rss_bytes)
        if self._device_kind:
            holder.process_device_bytes += allocated_bytes
        holder.process_host_bytes += resident_bytes if self._device_kind else max(allocated_bytes, resident_bytes)


def lowest(readings: Iterable[MemoryReading]) -> MemoryReading:
    ma_bytes, mr_bytes, rss_bytes = map(min, zip(*(reading[:3] for reading in readings), strict=True))
    return MemoryReading(ma_bytes, mr_bytes, rss_bytes)
