"""What each stage means: its parameters, its float64 definition and the ops it lowers to."""
