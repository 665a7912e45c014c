"""TensorFlow ops that run on OpenVINO."""

import pathlib

import tensorflow as tf

_HERE = pathlib.Path(__file__).parent
_ops = tf.load_op_library(str(_HERE / "_ovtf_op.so"))


def dense_relu(x, weights):
    """relu(x @ weights), for float32 matrices."""
    return _ops.openvino_dense_relu(x, weights)
