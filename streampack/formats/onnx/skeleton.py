"""An ONNX file without its weights."""

import os

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from streampack.formats.onnx.schema import CHILDREN, EXTERNAL_DATA
from streampack.storage.skeleton import Payload, Schema, Stripper
from streampack.storage.wire import FIXED32, FIXED64, VARINT, Scanner, WireError, length_field

RAW_DATA = 9
# TensorProto's repeated number fields, and the wire type of their entries.
NUMBER_FIELDS = {4: FIXED32, 5: VARINT, 7: VARINT, 10: FIXED64, 11: VARINT}


class Skeleton:
    def __init__(self, scanner: Scanner) -> None:
        # To match parsed tensors with their payloads, each gets an extra external_data entry that holds its
        # payload's index. The entry's key is random, so that no file has it already.
        self._index_key = os.urandom(8).hex()
        self._encoded_key = length_field(1, self._index_key.encode())
        stripper = Stripper(scanner, Schema(CHILDREN, (RAW_DATA,), NUMBER_FIELDS, self._index_field))
        self._payloads = stripper.payloads
        try:
            self.model = ModelProto.FromString(stripper.skeleton)
        except DecodeError:
            raise WireError("it is not a valid ModelProto") from None

    def _index_field(self, index: int) -> bytes:
        return length_field(EXTERNAL_DATA, self._encoded_key + length_field(2, b"%d" % index))

    def take_payload(self, tensor: TensorProto) -> Payload:
        entries = tensor.external_data
        indexes = [entry.value for entry in entries[:] if entry.key == self._index_key]
        if len(indexes) != 1:
            raise WireError(f"tensor {tensor.name!r} is incomplete or defined twice")
        del entries[-1]
        return self._payloads[int(indexes[0])]
