import os

# Keras reads this when it is first imported. Its default back end, TensorFlow, is not installed.
os.environ["KERAS_BACKEND"] = "jax"
