"""Where events come from: HL7, file importers and the simulator."""
