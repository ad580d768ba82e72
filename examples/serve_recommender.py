"""Prints how likely one user is to click on each item, by the model that recommender.py has exported.

It needs TensorFlow, and not tfwire: python examples/serve_recommender.py /tmp/recommender
"""

import sys

import numpy as np
import tensorflow as tf

model = tf.saved_model.load(f"{sys.argv[1]}/served")
items = np.arange(100)
features = {"user": np.full(100, 1 << 40), "item": items, "history": np.tile([7, 42, -1], (100, 1))}
np.savetxt(sys.stdout, model.serve(features), "%.5f")
