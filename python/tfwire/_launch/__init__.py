"""`tfwire run`: the tasks of one job, which is `fixed` or `elastic`.

The launcher (`attempt`) starts one `agent` on each host, here or over ssh (`connection`). The agent starts
that host's tasks, forwards their output, and kills them when the launcher's pipe closes, for any reason.
"""
