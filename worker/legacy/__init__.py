"""Classes and functions of earlier releases that the worker itself no longer uses.

Nothing imports this package. Old callers reach it through the forwarding table, moved.txt.
"""
