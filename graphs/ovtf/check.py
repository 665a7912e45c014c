"""Checks the op's numbers against numpy, eagerly and inside a TensorFlow graph."""

import importlib.util

import numpy as np
import ovtf
import tensorflow as tf

assert importlib.util.find_spec("openvino") is None, "the wheel must bring its own OpenVINO"

random = np.random.default_rng(0)
worst = 0.0
for rows, inner, columns in [(1, 1, 1), (3, 5, 2), (64, 128, 32)]:
    x = random.standard_normal((rows, inner), dtype=np.float32)
    weights = random.standard_normal((inner, columns), dtype=np.float32)
    expected = np.maximum(x @ weights, 0)
    for dense_relu in [ovtf.dense_relu, tf.function(ovtf.dense_relu)]:
        got = dense_relu(x, weights).numpy()
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
        worst = max(worst, float(np.abs(got - expected).max()))

print(f"TensorFlow {tf.__version__} computed relu(x @ w) through OpenVINO {ovtf.openvino_version()}: "
      f"it matches numpy (largest difference {worst:.2g})")
