"""A job that goes on when its workers fail, leave or are added.

The `supervisor` fills the `slots` of the hosts, which `discovery` may list, through a `pool` of agents. The
`workers` propose `generations`, and `membership` records those. `endings` decides when the job is over.
"""

from tfwire._launch.elastic.supervisor import run

__all__ = ["run"]
