"""TensorFlow's `tf.train.Example`."""
