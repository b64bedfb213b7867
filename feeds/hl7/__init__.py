"""HL7 v2 feeds: messages to events, and the MLLP server that takes them in."""
