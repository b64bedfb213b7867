"""Looking after a deployment: its health, its topics' settings and fingerprints, retries and erasure."""
