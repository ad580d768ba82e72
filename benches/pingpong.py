"""An mpi4py ping-pong of data that was written: `mpirun -n 2 pingpong.py BYTES ROUNDS` prints MB/s.

mpi4py's own never writes what it sends, so all of it is the kernel's one zero page and stays in the cache.
"""

import sys

import numpy as np
from mpi4py import MPI

WARM_UP = 3


def main() -> None:
    size, rounds = map(int, sys.argv[1:])
    world = MPI.COMM_WORLD
    sent, received = np.full(size, world.rank + 1, np.uint8), np.zeros(size, np.uint8)

    def seconds(trips: int) -> float:
        start = MPI.Wtime()
        for _ in range(trips):
            for sender in (0, 1):
                if world.rank == sender:
                    world.Send(sent, 1 - sender)
                else:
                    world.Recv(received, sender)
        return float(MPI.Wtime() - start)

    seconds(WARM_UP)
    speed = 2 * rounds * size / seconds(rounds)
    if not (received == 2 - world.rank).all():
        sys.exit("the wrong bytes arrived")
    if world.rank == 0:
        print(f"{speed / 1e6:.1f}")


if __name__ == "__main__":
    main()
