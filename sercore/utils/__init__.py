"""Infrastructure: the cache, paths, devices and progress bars."""
