"""HDF5 and Zarr arrays, which `from_source` and `from_tensor_slices` read where they are stored."""
