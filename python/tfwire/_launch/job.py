"""What a job runs, and where."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tfwire._launch.connection import Ssh
from tfwire._launch.hosts import Host


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    hosts: Sequence[Host]
    """Each has a worker for each slot."""
    servers: int = 0
    protocol: str = "grpc+wire"
    variables: Mapping[str, str] = field(default_factory=dict)
    ssh: Ssh = field(default_factory=Ssh)
    start_seconds: float = 30
    grace_seconds: float = 10
    max_restarts: int = 0
    output_folder: Path | None = None
    is_labelled: bool = True

    def placement(self) -> dict[str, Host]:
        """Each task's host. The chief is on the first, and the parameter servers are placed round-robin."""
        workers = [host for host in self.hosts for _ in range(host.slots)]
        placed = {f"worker {index}": host for index, host in enumerate(workers)}
        if self.servers:
            placed["chief 0"] = self.hosts[0]
        return placed | {f"ps {index}": self.hosts[index % len(self.hosts)] for index in range(self.servers)}
