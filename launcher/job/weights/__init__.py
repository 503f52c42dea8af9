"""A run's weights outside its training, and weights from elsewhere."""
