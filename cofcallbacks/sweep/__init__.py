"""From a grid to ranked runs."""
