"""The changes to Keras 3 that `tfwire.distribute.MultiWorkerMirroredStrategy` needs."""
