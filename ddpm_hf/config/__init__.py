"""Settings and presets. Nothing here imports torch, so the command line can describe itself at once."""
