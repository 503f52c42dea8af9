"""The files and messages of the Waymo Open Motion Dataset, read without TensorFlow."""
