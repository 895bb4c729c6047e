"""Parameter sweeps: a grid of points, each of which runs a notebook in a separate directory."""
