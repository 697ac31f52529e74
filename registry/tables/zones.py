"""Finds the time zones of a table's columns, and says when new times may be shifted by them."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import Features
from tpuexp.typing import JsonObject

from .names import match_columns
from .options import ReadOptions
from .schema.profile import TableProfile

_UTC = "UTC"
WRITTEN_ZONE = (
    r"(?i):\d\d(?:[.,]\d+)? ?(?:[ap]m ?)?(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?)$"
)


def zone_notes(profile: TableProfile, dates: Iterable[str], options: ReadOptions) -> JsonObject:
    zones = {name: zone for name in dates if (zone := zone_of(profile, name))}
    return {"zones": zones} if zones and options.data_rules >= 2 else {}


def zone_warnings(profile: TableProfile, features: Features, options: ReadOptions) -> Iterator[str]:
    """Yield a warning for each column of local times that has its zone on only one side."""
    if options.data_rules == 1:  # such a run did not record its zones
        return
    file, zones = profile.files[0].name, features.notes.get("zones", {})
    dates = [name for name, feature in features.inputs.items() if feature.base_type == "date"]
    for name, column in match_columns(dates, profile.columns).items():
        then, now = zones.get(name), zone_of(profile, column)
        if then not in (None, _UTC) and now is None and _cells(profile, column):
            yield (
                f"The times in {name} were in {then} in training. In {file} they have no"
                " zone, and are read as UTC. If they are local, add their offset."
            )
        elif then is None and now not in (None, _UTC):
            yield (
                f"The times in {name} had no zone in training. In {file} they are in {now}, and"
                " are converted to UTC. If those of training were local, remove the zone."
            )


def zone_of(profile: TableProfile, column: str) -> str | None:
    """Return the zone in the column's type, or else the first offset that its text has."""
    zone: str | None = getattr(profile.types.get(column), "tz", None)
    if zone is None:
        found = pc.extract_regex(_cells(profile, column), WRITTEN_ZONE).drop_null()
        written = pc.unique(found.field("zone")).to_pylist()
        zone = min(written, key=_is_utc, default=None)  # London has no offset in winter
    return _UTC if zone and _is_utc(zone) else zone


def _is_utc(zone: str) -> bool:
    return zone.upper().removeprefix("ETC/").rstrip("+-0:") in ("", "Z", "UTC", "GMT")


def _cells(profile: TableProfile, column: str) -> pa.Array:
    cells = profile.sample.text(column)
    return cells.drop_null() if cells.type == pa.string() else pa.array([], pa.string())
