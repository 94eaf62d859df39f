"""Saved results. docs/saving.md describes the format.

Saving has three steps, and loading reverses them:

1. `schema` converts a result to a record, a dict whose keys are fixed by the format. The writer
   and reader of each nested record are in `records`.
2. `codec` encodes the record's values as JSON types and numeric arrays.
3. `archive` adds the format version. That state is pickled, or written to an ``.npz`` file.

When a result of an earlier format is loaded, `migrations` converts its record to the current one.
"""
