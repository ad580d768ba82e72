"""Trains a Keras model on the digits that produce.py serves from another process."""

import argparse
import subprocess
import sys

import keras
import produce
import tensorflow as tf

import tfwire
from tfwire.data import StreamDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="wire://127.0.0.1:7880")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    signature = (tf.TensorSpec([None, 8, 8], tf.uint8), tf.TensorSpec([None], tf.int32))
    batches = StreamDataset(arguments.url, output_signature=signature)
    model = keras.Sequential(
        [
            keras.Input((8, 8)),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Flatten(),
            keras.layers.Dense(256, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["accuracy"])

    # It could as well be started by hand, on another machine.
    producer = subprocess.Popen(
        [sys.executable, produce.__file__, arguments.url, f"--epochs={arguments.epochs}"]
    )
    try:
        model.fit(batches, epochs=arguments.epochs, shuffle=False, verbose=2)
    finally:
        producer.kill()
        producer.wait()

    images, labels = (part[produce.TRAINING_ROWS :] for part in produce.load())
    print(f"Accuracy on {len(labels)} other digits: {model.evaluate(images, labels, verbose=0)[1]:.1%}")
    for transport, carried in tfwire.stats().items():
        if carried["bytes_received"]:
            print(f"{carried['bytes_received']:,} bytes came over {transport}")


if __name__ == "__main__":
    main()
