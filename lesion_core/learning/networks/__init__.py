"""Training neural networks: fine-tuned encoders, and the edge network."""
