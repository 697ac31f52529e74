"""The Arrow types that a typed file gives its columns. A text file gives none."""

from collections.abc import Iterable

import pyarrow as pa

ColumnTypes = dict[str, pa.DataType]


def is_list(kind: pa.DataType | None) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def holds_strings(kind: pa.DataType | None) -> bool:
    """Tell whether it is the type of strings, or of categories that are strings."""
    if isinstance(kind, pa.DictionaryType):
        kind = kind.value_type
    return kind is not None and pa.types.is_string(kind)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Drop what only says how a library lays values out, so that all libraries give one type."""
    if isinstance(kind, pa.BaseExtensionType):
        is_like_storage = is_list(kind.storage_type) or pa.types.is_integer(kind.storage_type)
        return plain_type(kind.storage_type) if is_like_storage else pa.string()  # such as a UUID
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), plain_type(kind.value_type), kind.ordered)
    if is_list(kind) or isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        return pa.list_(plain_type(kind.value_type), getattr(kind, "list_size", -1))
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    return pa.binary() if kind in (pa.large_binary(), pa.binary_view()) else kind


def common_type(kinds: Iterable[pa.DataType | None]) -> pa.DataType | None:
    """Return the type that holds a column of all files, or None if one is text or they clash."""
    distinct = [kind for kind in dict.fromkeys(kinds) if kind != pa.null()] or [pa.null()]
    schemas = [pa.schema([("column", kind)]) for kind in distinct if kind is not None]
    if len(schemas) < len(distinct):
        return None
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowTypeError, pa.ArrowInvalid):  # only some files may store strings as categories
        return pa.string() if all(map(holds_strings, distinct)) else None
