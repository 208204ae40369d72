"""NIfTI images in and out, as (voxel, time) arrays."""
