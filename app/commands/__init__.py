"""One module for each command. Heavy imports stay inside functions, so that --help is quick."""
