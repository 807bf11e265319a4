"""The readers turn users' files into records, without importing JAX.

`sources` finds a file and decodes its lines. `tables` splits it into rows, by one of the `layouts`. The modules whose
names end in `records`, and `collection`, say what a row means to a task, and `rows` accounts for the rows that fail.
"""
