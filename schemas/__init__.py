"""Contracts: typed records, their Avro schemas, wire framing, clinical codes and units."""
