from collections.abc import Callable, Sequence

import numpy as np

class Outcome:
    @property
    def shape(self) -> list[int]: ...
    @property
    def counts(self) -> list[int]: ...
    def bytes(self) -> np.ndarray: ...
    def dlpack(self, dtype: str) -> object: ...

class Group:
    def __init__(
        self,
        ranks: Sequence[int],
        error: Callable[[int, str], Exception],
        start_error: Callable[[int, str], Exception],
    ) -> None: ...
    def all_reduce_into(self, input: object, output: object, reduction: object) -> bool: ...
    def run(
        self,
        call: tuple[str, str, Sequence[int]],
        naming: tuple[str | None, Sequence[str]],
        inputs: Sequence[tuple[np.ndarray, str]],
        output: np.ndarray | None,
        /,
    ) -> list[Outcome]: ...
    def run_on_gpu(
        self,
        call: tuple[str, str, Sequence[int]],
        name: str | None,
        tensor: tuple[str, Sequence[int]],
        memory: Sequence[tuple[int, int]],
        stream: int,
    ) -> Outcome: ...
    def compare(self, name: str, texts: tuple[str, str, str]) -> None: ...
