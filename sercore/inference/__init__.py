"""Training a final model, and inference with it: `Recogniser`, `Predictor` and `embed`."""
