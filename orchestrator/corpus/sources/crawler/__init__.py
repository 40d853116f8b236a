"""A polite crawler that works in rounds.

Hosts are dealt out over partitions. In a round, one task for each partition loads its frontier from the store, fetches
for some seconds, and leaves a WARC file, its new frontier, and the links that it found for the other partitions.
"""
