"""Executors run tasks on a shared, picklable context: in this process, in a pool or on Dask."""
