"""`tfwire run`: the tasks of one job, which start, fail and end together.

The launcher (`job`) starts one `agent` on each host, here or over ssh (`connection`). The agent starts that
host's tasks, passes their output on, and kills them when the launcher's pipe closes, for whatever reason.
"""
