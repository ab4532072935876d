"""What a safetensors header calls each dtype that it can hold."""

from streampack.core.dtypes import BY_NAME

_CODES = {
    "float32": "F32",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "bool": "BOOL",
    "float16": "F16",
    "float64": "F64",
    "uint32": "U32",
    "uint64": "U64",
    "complex64": "C64",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn": "F4",
    "float8_e8m0fnu": "F8_E8M0",
    "float6_e2m3fn": "F6_E2M3",
    "float6_e3m2fn": "F6_E3M2",
}
TO_CODE = {BY_NAME[name]: code for name, code in _CODES.items()}
FROM_CODE = {code: dtype for dtype, code in TO_CODE.items()}
