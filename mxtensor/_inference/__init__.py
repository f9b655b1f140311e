"""Converting models for inference."""
