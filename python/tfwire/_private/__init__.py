"""Every private name of TensorFlow and Keras that the package uses, in a module for each topic.

Nothing here has a fallback, so a name that a new version has dropped raises an error where it is needed. A
subclass that overrides a private method declares that with `overrides`. Otherwise, if the method were
renamed, the override would silently never be called.
"""

# ruff: noqa: F403
from tfwire._private.datasets import *
from tfwire._private.eager import *
from tfwire._private.graphs import *
from tfwire._private.keras_fit import *
from tfwire._private.keras_models import *
from tfwire._private.optimizers import *
from tfwire._private.patching import *
from tfwire._private.strategies import *
from tfwire._private.variables import *
