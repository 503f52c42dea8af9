"""From a scene to grids: the official ground truth and the inputs of the model."""
