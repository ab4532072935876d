"""Batch normalization, and local response normalization."""

from functools import partial, reduce

from streampack.formats.tensorflow.translation.call import Call, Result, padded, pending, translates
from streampack.formats.tensorflow.translation.elementwise import along_channels, apply
from streampack.formats.tensorflow.translation.windows import to_channels_first
from streampack.graph.building import linear
from streampack.graph.building.wires import Value, Wire

_SMALL_ALPHA = 2e-3


@translates("LRN")
def local_response(call: Call) -> Result:
    build, (x, order, sizes) = call.build, to_channels_first(call, call[0], 4)
    radius = call.attribute("depth_radius", 5)
    alpha, beta, bias = (float(call.attribute(*pair)) for pair in (("alpha", 1), ("beta", 0.5), ("bias", 1)))
    # ONNX Runtime's LRN takes only positive settings. It also keeps a running sum, in which one large square
    # leaves an error that only a small alpha hides.
    if x.array is not None or (0 < alpha < bias * _SMALL_ALPHA and beta > 0):
        size = 2 * radius + 1
        return pending(build("LRN", x, size=size, alpha=alpha * size, beta=beta, bias=bias), order)
    radius = min(radius, sizes[1] or radius)
    squares = padded(build, build("Mul", x, x), [radius, radius], 1, 1)
    parts = (build("Slice", squares, [at], [at - 2 * radius or 2**62], [1]) for at in range(2 * radius + 1))
    scale = build(
        "Add", build("Mul", reduce(partial(build, "Add"), parts), call.like(alpha)), call.like(bias)
    )
    return pending(build("Mul", x, build("Pow", scale, call.like(-beta))), order)


@translates("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(call: Call) -> Result:
    build, (x, scale, offset, mean, variance) = call.build, call.inputs
    x.of_rank(len(call.attribute("data_format", "NHWC")))
    epsilon = call.attribute("epsilon", 1e-4)
    if not call.attribute("is_training", True):
        return _normalize(call, x, scale, offset, mean, variance, epsilon), mean, variance
    # In training, the op uses the batch's own statistics. Keras spells a layer norm this way.
    channel = 1 if call.attribute("data_format", "").startswith("NC") else x.rank - 1
    axes = [x.axis(axis) for axis in range(x.rank) if axis != channel]
    wide = build.cast(x.wire, scale.dtype)
    middle = build("ReduceMean", wide, axes)
    centred = build("Sub", wide, middle)
    squares = build("ReduceMean", build("Mul", centred, centred), axes)
    spread = build("Add", squares, build.constant(epsilon, scale.dtype))
    result = x._replace(wire=build("Div", centred, build("Sqrt", spread)))
    result = apply(
        build,
        "Add",
        apply(build, "Mul", result, along_channels(call, scale, x)),
        along_channels(call, offset, x),
    )
    # TensorFlow returns the unbiased variance.
    count = build("ReduceProd", build("Gather", build.shape(Value(wide)), axes), keepdims=0)
    terms = (build.cast(term, scale.dtype) for term in (count, build("Max", build("Sub", count, 1), 1)))
    unbiased = build("Mul", squares, build("Div", *terms))
    return (
        result._replace(wire=build.cast(result.wire, x.dtype)),
        *(
            _averaged(call, old, build("Squeeze", new, axes))
            for old, new in ((mean, middle), (variance, unbiased))
        ),
    )


def _averaged(call: Call, old: Value, new: Wire) -> Wire:
    build, share = call.build, call.attribute("exponential_avg_factor", 1)
    if share == 1:
        return new
    kept, added = (build.constant(number, new.dtype) for number in (1 - share, share))
    return build("Add", build("Mul", old, kept), build("Mul", new, added))


@translates("BatchNormWithGlobalNormalization")
def old_batch_norm(call: Call) -> Result:
    x, mean, variance, offset, scale = call.inputs
    if not call.attribute("scale_after_normalization"):
        scale = Value(call.like(1))
    return _normalize(call, x, scale, offset, mean, variance, call.attribute("variance_epsilon"))


def _normalize(
    call: Call, x: Value, scale: Value, offset: Value, mean: Value, variance: Value, epsilon: float
) -> Value:
    build = call.build
    factor = Value(
        build("Div", scale, build("Sqrt", build("Add", variance, build.constant(epsilon, variance.dtype))))
    )
    shift = Value(build("Sub", offset, build("Mul", mean, factor)))
    axis = 1 if call.attribute("data_format", "").startswith("NC") else -1
    factors, offsets = (linear.per_channel(x, constant, axis) for constant in (factor, shift))
    if factors is not None and offsets is not None and linear.fold_factor(build, x, factors):
        return linear.fold_offset(build, x, offsets)
    # For f16, TensorFlow too computes in the type of the statistics.
    wide = x._replace(wire=build.cast(x.wire, factor.dtype))
    factor, shift = (along_channels(call, vector, x) for vector in (factor, shift))
    result = apply(build, "Add", apply(build, "Mul", wide, factor), shift)
    return result._replace(wire=build.cast(result.wire, x.dtype))
