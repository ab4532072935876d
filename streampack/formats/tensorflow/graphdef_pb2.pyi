from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DT_INVALID: _ClassVar[Type]
    DT_FLOAT: _ClassVar[Type]
    DT_DOUBLE: _ClassVar[Type]
    DT_INT32: _ClassVar[Type]
    DT_UINT8: _ClassVar[Type]
    DT_INT16: _ClassVar[Type]
    DT_INT8: _ClassVar[Type]
    DT_STRING: _ClassVar[Type]
    DT_COMPLEX64: _ClassVar[Type]
    DT_INT64: _ClassVar[Type]
    DT_BOOL: _ClassVar[Type]
    DT_QINT8: _ClassVar[Type]
    DT_QUINT8: _ClassVar[Type]
    DT_QINT32: _ClassVar[Type]
    DT_BFLOAT16: _ClassVar[Type]
    DT_QINT16: _ClassVar[Type]
    DT_QUINT16: _ClassVar[Type]
    DT_UINT16: _ClassVar[Type]
    DT_COMPLEX128: _ClassVar[Type]
    DT_HALF: _ClassVar[Type]
    DT_RESOURCE: _ClassVar[Type]
    DT_VARIANT: _ClassVar[Type]
    DT_UINT32: _ClassVar[Type]
    DT_UINT64: _ClassVar[Type]
    DT_FLOAT8_E5M2: _ClassVar[Type]
    DT_FLOAT8_E4M3FN: _ClassVar[Type]
    DT_FLOAT8_E4M3FNUZ: _ClassVar[Type]
    DT_FLOAT8_E4M3B11FNUZ: _ClassVar[Type]
    DT_FLOAT8_E5M2FNUZ: _ClassVar[Type]
    DT_INT4: _ClassVar[Type]
    DT_UINT4: _ClassVar[Type]
    DT_FLOAT_REF: _ClassVar[Type]
    DT_DOUBLE_REF: _ClassVar[Type]
    DT_INT32_REF: _ClassVar[Type]
    DT_UINT8_REF: _ClassVar[Type]
    DT_INT16_REF: _ClassVar[Type]
    DT_INT8_REF: _ClassVar[Type]
    DT_STRING_REF: _ClassVar[Type]
    DT_COMPLEX64_REF: _ClassVar[Type]
    DT_INT64_REF: _ClassVar[Type]
    DT_BOOL_REF: _ClassVar[Type]
    DT_QINT8_REF: _ClassVar[Type]
    DT_QUINT8_REF: _ClassVar[Type]
    DT_QINT32_REF: _ClassVar[Type]
    DT_BFLOAT16_REF: _ClassVar[Type]
    DT_QINT16_REF: _ClassVar[Type]
    DT_QUINT16_REF: _ClassVar[Type]
    DT_UINT16_REF: _ClassVar[Type]
    DT_COMPLEX128_REF: _ClassVar[Type]
    DT_HALF_REF: _ClassVar[Type]
    DT_RESOURCE_REF: _ClassVar[Type]
    DT_VARIANT_REF: _ClassVar[Type]
    DT_UINT32_REF: _ClassVar[Type]
    DT_UINT64_REF: _ClassVar[Type]
DT_INVALID: Type
DT_FLOAT: Type
DT_DOUBLE: Type
DT_INT32: Type
DT_UINT8: Type
DT_INT16: Type
DT_INT8: Type
DT_STRING: Type
DT_COMPLEX64: Type
DT_INT64: Type
DT_BOOL: Type
DT_QINT8: Type
DT_QUINT8: Type
DT_QINT32: Type
DT_BFLOAT16: Type
DT_QINT16: Type
DT_QUINT16: Type
DT_UINT16: Type
DT_COMPLEX128: Type
DT_HALF: Type
DT_RESOURCE: Type
DT_VARIANT: Type
DT_UINT32: Type
DT_UINT64: Type
DT_FLOAT8_E5M2: Type
DT_FLOAT8_E4M3FN: Type
DT_FLOAT8_E4M3FNUZ: Type
DT_FLOAT8_E4M3B11FNUZ: Type
DT_FLOAT8_E5M2FNUZ: Type
DT_INT4: Type
DT_UINT4: Type
DT_FLOAT_REF: Type
DT_DOUBLE_REF: Type
DT_INT32_REF: Type
DT_UINT8_REF: Type
DT_INT16_REF: Type
DT_INT8_REF: Type
DT_STRING_REF: Type
DT_COMPLEX64_REF: Type
DT_INT64_REF: Type
DT_BOOL_REF: Type
DT_QINT8_REF: Type
DT_QUINT8_REF: Type
DT_QINT32_REF: Type
DT_BFLOAT16_REF: Type
DT_QINT16_REF: Type
DT_QUINT16_REF: Type
DT_UINT16_REF: Type
DT_COMPLEX128_REF: Type
DT_HALF_REF: Type
DT_RESOURCE_REF: Type
DT_VARIANT_REF: Type
DT_UINT32_REF: Type
DT_UINT64_REF: Type

class Graph(_message.Message):
    __slots__ = ("node", "library", "versions")
    NODE_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    node: _containers.RepeatedCompositeFieldContainer[Node]
    library: Library
    versions: Versions
    def __init__(self, node: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., library: _Optional[_Union[Library, _Mapping]] = ..., versions: _Optional[_Union[Versions, _Mapping]] = ...) -> None: ...

class Versions(_message.Message):
    __slots__ = ("producer",)
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    producer: int
    def __init__(self, producer: _Optional[int] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "op", "input", "attr")
    class AttrEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    ATTR_FIELD_NUMBER: _ClassVar[int]
    name: str
    op: str
    input: _containers.RepeatedScalarFieldContainer[str]
    attr: _containers.MessageMap[str, Attribute]
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., input: _Optional[_Iterable[str]] = ..., attr: _Optional[_Mapping[str, Attribute]] = ...) -> None: ...

class Attribute(_message.Message):
    __slots__ = ("list", "s", "i", "f", "b", "type", "shape", "tensor", "placeholder", "func")
    LIST_FIELD_NUMBER: _ClassVar[int]
    S_FIELD_NUMBER: _ClassVar[int]
    I_FIELD_NUMBER: _ClassVar[int]
    F_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    FUNC_FIELD_NUMBER: _ClassVar[int]
    list: List
    s: bytes
    i: int
    f: float
    b: bool
    type: Type
    shape: Shape
    tensor: Tensor
    placeholder: str
    func: Callee
    def __init__(self, list: _Optional[_Union[List, _Mapping]] = ..., s: _Optional[bytes] = ..., i: _Optional[int] = ..., f: _Optional[float] = ..., b: bool = ..., type: _Optional[_Union[Type, str]] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., placeholder: _Optional[str] = ..., func: _Optional[_Union[Callee, _Mapping]] = ...) -> None: ...

class List(_message.Message):
    __slots__ = ("s", "i", "f", "b", "type", "shape", "func")
    S_FIELD_NUMBER: _ClassVar[int]
    I_FIELD_NUMBER: _ClassVar[int]
    F_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    FUNC_FIELD_NUMBER: _ClassVar[int]
    s: _containers.RepeatedScalarFieldContainer[bytes]
    i: _containers.RepeatedScalarFieldContainer[int]
    f: _containers.RepeatedScalarFieldContainer[float]
    b: _containers.RepeatedScalarFieldContainer[bool]
    type: _containers.RepeatedScalarFieldContainer[Type]
    shape: _containers.RepeatedCompositeFieldContainer[Shape]
    func: _containers.RepeatedCompositeFieldContainer[Callee]
    def __init__(self, s: _Optional[_Iterable[bytes]] = ..., i: _Optional[_Iterable[int]] = ..., f: _Optional[_Iterable[float]] = ..., b: _Optional[_Iterable[bool]] = ..., type: _Optional[_Iterable[_Union[Type, str]]] = ..., shape: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ..., func: _Optional[_Iterable[_Union[Callee, _Mapping]]] = ...) -> None: ...

class Callee(_message.Message):
    __slots__ = ("name", "attr")
    class AttrEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attribute, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTR_FIELD_NUMBER: _ClassVar[int]
    name: str
    attr: _containers.MessageMap[str, Attribute]
    def __init__(self, name: _Optional[str] = ..., attr: _Optional[_Mapping[str, Attribute]] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("dim", "unknown_rank")
    class Dimension(_message.Message):
        __slots__ = ("size",)
        SIZE_FIELD_NUMBER: _ClassVar[int]
        size: int
        def __init__(self, size: _Optional[int] = ...) -> None: ...
    DIM_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
    dim: _containers.RepeatedCompositeFieldContainer[Shape.Dimension]
    unknown_rank: bool
    def __init__(self, dim: _Optional[_Iterable[_Union[Shape.Dimension, _Mapping]]] = ..., unknown_rank: bool = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "tensor_shape", "tensor_content", "float_val", "double_val", "int_val", "scomplex_val", "int64_val", "bool_val", "dcomplex_val", "half_val", "uint32_val", "uint64_val", "float8_val", "streampack_payload")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SHAPE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_CONTENT_FIELD_NUMBER: _ClassVar[int]
    FLOAT_VAL_FIELD_NUMBER: _ClassVar[int]
    DOUBLE_VAL_FIELD_NUMBER: _ClassVar[int]
    INT_VAL_FIELD_NUMBER: _ClassVar[int]
    SCOMPLEX_VAL_FIELD_NUMBER: _ClassVar[int]
    INT64_VAL_FIELD_NUMBER: _ClassVar[int]
    BOOL_VAL_FIELD_NUMBER: _ClassVar[int]
    DCOMPLEX_VAL_FIELD_NUMBER: _ClassVar[int]
    HALF_VAL_FIELD_NUMBER: _ClassVar[int]
    UINT32_VAL_FIELD_NUMBER: _ClassVar[int]
    UINT64_VAL_FIELD_NUMBER: _ClassVar[int]
    FLOAT8_VAL_FIELD_NUMBER: _ClassVar[int]
    STREAMPACK_PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    dtype: Type
    tensor_shape: Shape
    tensor_content: bytes
    float_val: _containers.RepeatedScalarFieldContainer[float]
    double_val: _containers.RepeatedScalarFieldContainer[float]
    int_val: _containers.RepeatedScalarFieldContainer[int]
    scomplex_val: _containers.RepeatedScalarFieldContainer[float]
    int64_val: _containers.RepeatedScalarFieldContainer[int]
    bool_val: _containers.RepeatedScalarFieldContainer[bool]
    dcomplex_val: _containers.RepeatedScalarFieldContainer[float]
    half_val: _containers.RepeatedScalarFieldContainer[int]
    uint32_val: _containers.RepeatedScalarFieldContainer[int]
    uint64_val: _containers.RepeatedScalarFieldContainer[int]
    float8_val: bytes
    streampack_payload: int
    def __init__(self, dtype: _Optional[_Union[Type, str]] = ..., tensor_shape: _Optional[_Union[Shape, _Mapping]] = ..., tensor_content: _Optional[bytes] = ..., float_val: _Optional[_Iterable[float]] = ..., double_val: _Optional[_Iterable[float]] = ..., int_val: _Optional[_Iterable[int]] = ..., scomplex_val: _Optional[_Iterable[float]] = ..., int64_val: _Optional[_Iterable[int]] = ..., bool_val: _Optional[_Iterable[bool]] = ..., dcomplex_val: _Optional[_Iterable[float]] = ..., half_val: _Optional[_Iterable[int]] = ..., uint32_val: _Optional[_Iterable[int]] = ..., uint64_val: _Optional[_Iterable[int]] = ..., float8_val: _Optional[bytes] = ..., streampack_payload: _Optional[int] = ...) -> None: ...

class Library(_message.Message):
    __slots__ = ("function",)
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    function: _containers.RepeatedCompositeFieldContainer[Function]
    def __init__(self, function: _Optional[_Iterable[_Union[Function, _Mapping]]] = ...) -> None: ...

class Function(_message.Message):
    __slots__ = ("signature", "node_def", "ret")
    class Argument(_message.Message):
        __slots__ = ("name",)
        NAME_FIELD_NUMBER: _ClassVar[int]
        name: str
        def __init__(self, name: _Optional[str] = ...) -> None: ...
    class Signature(_message.Message):
        __slots__ = ("name", "input_arg", "output_arg")
        NAME_FIELD_NUMBER: _ClassVar[int]
        INPUT_ARG_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_ARG_FIELD_NUMBER: _ClassVar[int]
        name: str
        input_arg: _containers.RepeatedCompositeFieldContainer[Function.Argument]
        output_arg: _containers.RepeatedCompositeFieldContainer[Function.Argument]
        def __init__(self, name: _Optional[str] = ..., input_arg: _Optional[_Iterable[_Union[Function.Argument, _Mapping]]] = ..., output_arg: _Optional[_Iterable[_Union[Function.Argument, _Mapping]]] = ...) -> None: ...
    class RetEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    NODE_DEF_FIELD_NUMBER: _ClassVar[int]
    RET_FIELD_NUMBER: _ClassVar[int]
    signature: Function.Signature
    node_def: _containers.RepeatedCompositeFieldContainer[Node]
    ret: _containers.ScalarMap[str, str]
    def __init__(self, signature: _Optional[_Union[Function.Signature, _Mapping]] = ..., node_def: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., ret: _Optional[_Mapping[str, str]] = ...) -> None: ...
