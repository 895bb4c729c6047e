"""The papers' methods and their baselines, as systems with one interface and one registry."""
