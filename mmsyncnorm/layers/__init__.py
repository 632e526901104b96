"""The layers. Each owns its arguments and its state, and leaves the maths to the core."""
