"""What runs beside Dask, in the supervisor's descendants."""
