"""The sequencer, the matcher, the scorer and the sink, with their helpers."""
