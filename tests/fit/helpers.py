"""What the tests of this folder share."""

import keras
import tf_keras

import tfwire.collectives as hvd
from models import flat

PACKAGES = {"Keras 3": lambda: keras, "tf-keras": lambda: tf_keras}


def state_of(model):
    return flat([*model.weights, *model.optimizer.variables])


def at_rank(rank, package=keras, **hooks):
    return [package.callbacks.LambdaCallback(**hooks)] if hvd.rank() == rank else []
