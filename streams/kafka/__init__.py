"""Kafka as the stages use it: the cluster, its topics, changelogs, and the agent that runs a stage."""
