"""--scheduler: the same units of work, on a dask.distributed cluster that shares our file system."""
