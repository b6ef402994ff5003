"""Forecasts the speed of layouts without running them: one rank is timed alone, and its messages are priced."""
