"""Formula parsing, and the conversion of a DataFrame to arrays, through patsy.

This package uses patsy's terminology. A *factor* is any variable or expression in a formula,
numeric or categorical, and is identified by its source *code*, such as ``"log(x)"``. A *term* is a
product of factors. To *fit* a factor is to fix its levels and the state of its transforms.

`dataset.prepare_dataset` is the entry point for data in memory, and `dask_source.DaskSource` for a
Dask frame.
"""
