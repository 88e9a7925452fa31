"""covey.Pool and %%covey.

In the parent, `pool` and `magic` are what users call. They hand each order to the `conductor`, whose thread owns the
`crew` of processes, has `supervision` see the order through, and mends what it broke. Output gathers in a `transcript`
for the `views`, and `blame` makes one exception of the ranks'. `traces` and `benchmarks` make the plots.

In a rank, `rank` takes orders and interrupts them, and `session` holds the variables and does the work.
"""
