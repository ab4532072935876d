from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Manifest(_message.Message):
    __slots__ = ("options", "data_file", "commits", "extents", "tensors", "graph", "source_checksum", "files", "obsolete", "source_graph_checksum", "obfuscated", "templates", "metadata")
    class TemplatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DATA_FILE_FIELD_NUMBER: _ClassVar[int]
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    SOURCE_CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    OBSOLETE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_GRAPH_CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    OBFUSCATED_FIELD_NUMBER: _ClassVar[int]
    TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    options: str
    data_file: str
    commits: _containers.RepeatedCompositeFieldContainer[Commit]
    extents: _containers.RepeatedCompositeFieldContainer[Extent]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    graph: bytes
    source_checksum: bytes
    files: _containers.RepeatedCompositeFieldContainer[File]
    obsolete: _containers.RepeatedCompositeFieldContainer[File]
    source_graph_checksum: bytes
    obfuscated: bool
    templates: _containers.ScalarMap[str, str]
    metadata: _containers.ScalarMap[str, str]
    def __init__(self, options: _Optional[str] = ..., data_file: _Optional[str] = ..., commits: _Optional[_Iterable[_Union[Commit, _Mapping]]] = ..., extents: _Optional[_Iterable[_Union[Extent, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., graph: _Optional[bytes] = ..., source_checksum: _Optional[bytes] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., obsolete: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., source_graph_checksum: _Optional[bytes] = ..., obfuscated: bool = ..., templates: _Optional[_Mapping[str, str]] = ..., metadata: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("start", "end", "digest")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    digest: bytes
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Extent(_message.Message):
    __slots__ = ("offset", "length", "dtype", "shape", "checksum", "key", "probe", "statistics", "file")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    length: int
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    checksum: bytes
    key: bytes
    probe: bytes
    statistics: Statistics
    file: int
    def __init__(self, offset: _Optional[int] = ..., length: _Optional[int] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., checksum: _Optional[bytes] = ..., key: _Optional[bytes] = ..., probe: _Optional[bytes] = ..., statistics: _Optional[_Union[Statistics, _Mapping]] = ..., file: _Optional[int] = ...) -> None: ...

class Statistics(_message.Message):
    __slots__ = ("minimum", "maximum", "norm", "error_norm", "clamped", "overflowed", "flushed", "not_finite")
    MINIMUM_FIELD_NUMBER: _ClassVar[int]
    MAXIMUM_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    ERROR_NORM_FIELD_NUMBER: _ClassVar[int]
    CLAMPED_FIELD_NUMBER: _ClassVar[int]
    OVERFLOWED_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    NOT_FINITE_FIELD_NUMBER: _ClassVar[int]
    minimum: float
    maximum: float
    norm: float
    error_norm: float
    clamped: int
    overflowed: int
    flushed: int
    not_finite: int
    def __init__(self, minimum: _Optional[float] = ..., maximum: _Optional[float] = ..., norm: _Optional[float] = ..., error_norm: _Optional[float] = ..., clamped: _Optional[int] = ..., overflowed: _Optional[int] = ..., flushed: _Optional[int] = ..., not_finite: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "extent", "fingerprint", "scales", "scale_axis")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    SCALE_AXIS_FIELD_NUMBER: _ClassVar[int]
    name: str
    extent: int
    fingerprint: bytes
    scales: int
    scale_axis: int
    def __init__(self, name: _Optional[str] = ..., extent: _Optional[int] = ..., fingerprint: _Optional[bytes] = ..., scales: _Optional[int] = ..., scale_axis: _Optional[int] = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("name", "checksum", "key", "size", "is_index", "is_replaced_in_place", "is_asset")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    IS_INDEX_FIELD_NUMBER: _ClassVar[int]
    IS_REPLACED_IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    IS_ASSET_FIELD_NUMBER: _ClassVar[int]
    name: str
    checksum: bytes
    key: bytes
    size: int
    is_index: bool
    is_replaced_in_place: bool
    is_asset: bool
    def __init__(self, name: _Optional[str] = ..., checksum: _Optional[bytes] = ..., key: _Optional[bytes] = ..., size: _Optional[int] = ..., is_index: bool = ..., is_replaced_in_place: bool = ..., is_asset: bool = ...) -> None: ...
