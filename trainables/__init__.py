"""What one trial does. Nothing here imports Ray or MLflow."""
