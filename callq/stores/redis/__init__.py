"""The Redis store. Its logic is in `lua/`, which opens with a map of every key in `base.lua`."""
