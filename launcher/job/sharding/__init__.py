"""A model that is spread over the ranks, with FSDP2 and torch.distributed.checkpoint."""
