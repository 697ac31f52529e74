"""Using a trained run: predicting, exporting, serving and compressing."""
