"""What one trial does. Nothing here imports Ray or MLflow."""

from trainables import moved as moved
