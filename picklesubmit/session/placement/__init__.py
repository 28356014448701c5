"""Fitting a request to a cluster.

``fitting`` and ``limits`` judge one partition, and ``placer`` chooses among them or explains why none fits.
"""
