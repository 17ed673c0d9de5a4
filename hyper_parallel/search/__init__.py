"""`hp.find_plan`: the quickest plan that fits a memory limit. It reads no name, and knows no op.

`recording` turns one step into a `graph`, in which layers that are alike share their nodes. `strategies` runs each kind
of call in many layouts of one axis, and so asks the op's own rule. `tables` combines the axes into a priced table for
each node, `totals` adds those up, and in `space` the `solver` picks a row of each. `patterns` writes the choice as a
plan, and `find` holds that against a dry run.
"""
