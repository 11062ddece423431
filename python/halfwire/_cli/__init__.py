"""The commands `halfwire doctor` and `halfwire bench`."""
