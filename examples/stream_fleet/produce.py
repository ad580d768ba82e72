"""Forks three producers, which share the batches of each epoch. One is killed on the way."""

import argparse
import multiprocessing
import os
import signal
from importlib.resources import as_file, files

import numpy as np

import tfwire

PRODUCERS, BATCHES, BATCH = 3, 36, 48
VICTIM, FATAL_EPOCH, FATAL_BATCH = 2, 2, 20
LAYOUT = {
    "images": ((BATCH, 8, 8), "float32"),
    "labels": ((BATCH,), "int32"),
    "place": ((2,), "int32"),
}


def produce(number: int, urls: list[str], epochs: int, digits: np.ndarray) -> None:
    with tfwire.Publisher(urls, equal_shares=True, epochs=True) as publisher:
        for epoch in range(epochs):
            # All producers shuffle alike, and each sends every third batch.
            rows = np.random.default_rng(epoch).permutation(BATCHES * BATCH).reshape(BATCHES, BATCH)
            for batch in range(number, BATCHES, PRODUCERS):
                if (number, epoch, batch) == (VICTIM, FATAL_EPOCH, FATAL_BATCH):
                    publisher.flush()
                    os.kill(os.getpid(), signal.SIGKILL)
                with publisher.reserve(LAYOUT) as element:
                    np.divide(digits[rows[batch], :-1].reshape(-1, 8, 8), 16, out=element["images"])
                    element["labels"][:] = digits[rows[batch], -1]
                    element["place"][:] = epoch, batch
            publisher.end_epoch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+", help="one for each trainer")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    with as_file(files("tfwire") / "_digits/digits.csv.gz") as path:
        digits = np.loadtxt(path, delimiter=",", dtype="uint8")

    fork = multiprocessing.get_context("fork")
    producers = [
        fork.Process(target=produce, args=(number, arguments.urls, arguments.epochs, digits))
        for number in range(PRODUCERS)
    ]
    for producer in producers:
        producer.start()
    for producer in producers:
        producer.join()


if __name__ == "__main__":
    main()
