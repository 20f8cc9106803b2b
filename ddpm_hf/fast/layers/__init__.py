"""Layers that stand in for those of a U-Net, and give the same numbers sooner."""
