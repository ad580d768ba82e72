"""Serves batches of handwritten digits, each shifted a little at random. It needs no TensorFlow."""

import argparse
from importlib.resources import as_file, files

import numpy as np

import tfwire

BATCH = 50
TRAINING_ROWS = 1500


def load() -> tuple[np.ndarray, np.ndarray]:
    """The 1,797 images of 8 x 8 pixels that come with tfwire, and their labels."""
    with as_file(files("tfwire") / "_digits/digits.csv.gz") as path:
        rows = np.loadtxt(path, delimiter=",", dtype="uint8")
    return rows[:, :-1].reshape(-1, 8, 8), rows[:, -1].astype("int32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    images, labels = load()
    padded, random = np.pad(images, [(0, 0), (0, 0), (1, 1)]), np.random.default_rng(0)

    with tfwire.Publisher(arguments.url, epochs=True) as publisher:
        for _ in range(arguments.epochs):
            for rows in random.permutation(TRAINING_ROWS).reshape(-1, BATCH):
                shift = random.choice([0, 1, 1, 2])
                publisher.send((padded[rows][:, :, shift : shift + 8], labels[rows]))
            publisher.end_epoch()


if __name__ == "__main__":
    main()
