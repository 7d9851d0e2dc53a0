"""The kernel store, and the folders that it reads: registries and the disk cache."""
