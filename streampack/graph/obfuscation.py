"""--obfuscate for an ONNX graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from onnx import ModelProto

from streampack.core.obfuscation import Obfuscator
from streampack.graph import walk

# Fields of ONNX's messages that hold the name of a value.
_VALUE_FIELDS = {
    "NodeProto": ("input", "output"),
    "FunctionProto": ("input", "output"),
    "TensorProto": ("name",),
    "ValueInfoProto": ("name",),
    "TensorAnnotation": ("tensor_name",),
    "ShardingSpecProto": ("tensor_name",),
    # Exporters name a dimension after the value that has it.
    "Dimension": ("dim_param",),
    "SimpleShardedDimProto": ("dim_param",),
}
_LABEL_FIELDS = {"NodeProto": "name", "GraphProto": "name"}
# Lists of key and value, and which of the two are names.
_NAME_PAIRS = {
    "quant_parameter_tensor_names": ("value",),
    "initialization_binding": ("key", "value"),
    "update_binding": ("key", "value"),
}
_DROPPED_FIELDS = {"doc_string", "metadata_props", "producer_name", "producer_version", "model_version"}


class Renamer:
    def __init__(self, obfuscator: Obfuscator) -> None:
        self._kept, self._name, self._hash = obfuscator.kept, obfuscator.name, obfuscator.hash
        self._functions: set[tuple[str, str]] = set()
        self._private_domains: set[str] = set()

    def rename(self, model: ModelProto) -> None:
        model.DiscardUnknownFields()
        model.ClearField("domain")
        # Before IR 4 every initializer is listed as an input, and none is a real one.
        weights = {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else set()
        for value in (item for item in model.graph.input if item.name not in weights):
            # Callers can fix an input's dimension by its name.
            self._kept.update([value.name, *_dimension_names(value.type)])
        self._kept.update(value.name for value in model.graph.output)
        # Ops such as BeamSearch find their subgraphs' inputs and outputs by name.
        for node in (node for node in walk.nodes(model) if node.domain.startswith(walk.CONTRIB_DOMAINS)):
            for subgraph in (found for attribute in node.attribute for found in walk.subgraphs(attribute)):
                self._kept.update(value.name for value in (*subgraph.input, *subgraph.output))
        # A runtime may have its own kernel for a function in its domains, which it finds by name.
        self._functions = {
            (function.domain, function.name)
            for function in model.functions
            if function.domain and not function.domain.startswith(walk.RUNTIME_DOMAINS)
        }
        self._private_domains = {domain for domain, _ in self._functions}
        for node in walk.nodes(model) if self._functions else ():
            if (node.domain, node.op_type) not in self._functions:
                self._private_domains.discard(node.domain)
        self._rewrite(model)

    def _rewrite(self, message: Any) -> None:
        kind = message.DESCRIPTOR.name
        if self._functions:
            self._rewrite_function_names(kind, message)
        for field, content in message.ListFields():
            name = field.name
            if name in _DROPPED_FIELDS:
                message.ClearField(name)
            elif name == _LABEL_FIELDS.get(kind):
                setattr(message, name, content and self._hash(content))
            elif name in _VALUE_FIELDS.get(kind, ()):
                if field.is_repeated:
                    content[:] = [value and self._name(value) for value in content[:]]
                else:
                    setattr(message, name, content and self._name(content))
            elif name == "external_data":  # a placeholder, which names a tensor of the pack
                self._rewrite_pairs(content[:1], ["value"])
            elif name in _NAME_PAIRS:
                self._rewrite_pairs(content, _NAME_PAIRS[name])
            elif field.message_type:
                for child in content[:] if field.is_repeated else [content]:
                    self._rewrite(child)

    def _rewrite_pairs(self, pairs: Iterable[Any], parts: Iterable[str]) -> None:
        for pair in pairs:
            for part in parts:
                setattr(pair, part, self._name(getattr(pair, part)))

    def _rewrite_function_names(self, kind: str, message: Any) -> None:
        field = {"NodeProto": "op_type", "FunctionProto": "name"}.get(kind)
        if field and (message.domain, getattr(message, field)) in self._functions:
            setattr(message, field, self._hash(getattr(message, field)))
            for attribute in message.attribute if kind == "NodeProto" else message.attribute_proto:
                attribute.name = self._hash(attribute.name)
            if kind == "FunctionProto":
                message.attribute[:] = list(map(self._hash, message.attribute))
                for attribute in _attributes_in(message):
                    if attribute.ref_attr_name:
                        attribute.ref_attr_name = self._hash(attribute.ref_attr_name)
            if message.overload:
                message.overload = self._hash(message.overload)
        if (field or kind == "OperatorSetIdProto") and message.domain in self._private_domains:
            message.domain = self._hash(message.domain)


def _dimension_names(value_type: Any) -> Iterator[str]:
    kind = value_type.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        yield from (dim.dim_param for dim in getattr(value_type, kind).shape.dim)
    elif kind in ("sequence_type", "optional_type"):
        yield from _dimension_names(getattr(value_type, kind).elem_type)
    elif kind == "map_type":
        yield from _dimension_names(value_type.map_type.value_type)


def _attributes_in(body: Any) -> Iterator[Any]:
    for node in body.node:
        for attribute in node.attribute:
            yield attribute
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _attributes_in(subgraph)
