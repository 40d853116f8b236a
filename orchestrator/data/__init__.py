"""From token shards to batches: the order of examples, packing, masking and the data loader."""
