"""What a sweep gives its user: progress, result tables, MLflow runs and exported models."""
