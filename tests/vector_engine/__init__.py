"""/device:VE:0 in TensorFlow, on the stand-in card."""
