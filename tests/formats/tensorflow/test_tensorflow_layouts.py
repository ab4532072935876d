"""Graphs as TensorFlow's own layout optimizer leaves them."""

import numpy as np
import pytest
import tensorflow as tf
from frozen import assert_matches, freeze, ops, v1
from support import random
from tensorflow.core.protobuf.device_properties_pb2 import NamedDevice
from tensorflow.python.grappler import cluster, tf_optimizer

import streampack

pytestmark = pytest.mark.tensorflow


def optimized_for_a_gpu(path, outputs):
    """Grappler only needs to be told of the device."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(v1.GraphDef.FromString(path.read_bytes()), name="")
        graph.get_collection_ref("train_op").extend(map(graph.get_operation_by_name, outputs))
        saved = v1.train.export_meta_graph()
    for node in saved.graph_def.node:
        node.device = "/device:GPU:0"
    gpu = NamedDevice(name="/device:GPU:0", properties={"type": "GPU", "environment": {"architecture": "6"}})
    rewriting = {"optimizers": ["layout"], "min_graph_nodes": -1}
    config = v1.ConfigProto(graph_options={"rewrite_options": rewriting})
    return tf_optimizer.OptimizeGraph(config, saved, cluster=cluster.Cluster(devices=[gpu]))


def image_network(x, margin):
    y = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, random(1, 3, 3, 4, 6), 1, "SAME"), random(2, 6)))
    sizes = tf.shape(y)
    results = [
        tf.concat([y, y * random(3, 6)], -1),
        tf.split(y, 2, 3)[1],
        tf.split(y, [2, -1], 1)[1],
        tf.reverse(y, [1, 3]),
        tf.pad(y, [[0, 0], [margin, 1], [0, margin], [1, 0]]),
        tf.pad(y, [[0, 0], [1, 2], [0, 1], [0, 0]], "SYMMETRIC"),
        tf.tile(y, [1, margin, 1, 2]),
        tf.slice(y, [0, margin, 1, 0], [-1, 3, -1, 2]),
        y[:, 1:, margin::2, :3],
        y + tf.fill(sizes, 0.5),
        tf.reduce_mean(y, [1, 2]),
        tf.reduce_max(y, [1, 2], keepdims=True),
        tf.squeeze(tf.nn.avg_pool2d(y, [7, 9], 1, "VALID"), [1, 2]),
        ops.MaxPoolV2(input=y, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"),
        tf.nn.conv2d_transpose(y, random(4, 3, 3, 5, 6), [sizes[0], 2 * sizes[1], 2 * sizes[2], 5], 2),
        v1.nn.fused_batch_norm(y, *(random(seed, 6) ** 2 for seed in range(4)), is_training=False)[0],
        tf.nn.depth_to_space(tf.concat([y, y], 3), 2),
        tf.reshape(y, [sizes[0], -1]),
    ]
    # The optimizer leaves an output's own node alone.
    return [tf.tanh(result) for result in results]


def volume_network(x, margin):
    y = tf.nn.relu(tf.nn.conv3d(x, random(1, 2, 2, 2, 4, 6), [1] * 5, "SAME"))
    padded = tf.pad(y, [[0, 0], [margin, 1], [0, margin], [1, 0], [0, 0]])
    return [tf.tanh(z) for z in (padded, tf.concat([y, y], -1), tf.reduce_sum(y, [1, 2, 3], keepdims=True))]


@pytest.mark.parametrize("has_batch", [True, False])
@pytest.mark.parametrize(("network", "shape"), [(image_network, (7, 9, 4)), (volume_network, (3, 4, 5, 4))])
def test_a_graph_after_the_layout_optimizer(tmp_path, out, network, shape, has_batch):
    path, arrays = tmp_path / "model.pb", [random(0, 2, *shape) / 20, np.int32(2)]
    feeds, expected = freeze(path, network, arrays, [(2 if has_batch else None, *shape), ()])
    outputs = [f"y{index}" for index in range(len(expected))]
    graph = optimized_for_a_gpu(path, outputs)
    found = {node.op for node in graph.node}
    assert "DataFormatDimMap" in found
    assert "DataFormatVecPermute" in found or network is volume_network
    path.write_bytes(graph.SerializeToString())
    streampack.build(path, out, target="onnx", output_node=outputs)
    assert_matches(out, feeds, expected)


def test_permuted_sizes_stay_known_beside_an_unknown_batch(tmp_path, out):
    def function(x):
        return tf.reshape(x, ops.DataFormatVecPermute(x=tf.shape(x), src_format="NCHW", dst_format="NHWC"))

    feeds, expected = freeze(tmp_path / "model.pb", function, [random(0, 2, 3, 4, 5)], [(None, 3, 4, 5)])
    streampack.build(tmp_path / "model.pb", out, target="onnx")
    assert_matches(out, feeds, expected)
    assert list(streampack.inspect(out).outputs[0].shape[1:]) == [4, 5, 3]
