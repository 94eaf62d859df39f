"""A ``write_*`` and a ``read_*`` function for each nested record of the current format.

Keys belong to the format, and do not change when an attribute is renamed. Readers ignore unknown
keys and require all others: a key that an earlier format lacks is supplied by its migration.
"""
