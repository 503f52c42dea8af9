"""The models that `params.model.name` chooses among, and what any model must be."""
