"""TOFU (arXiv 2401.06121): questions and answers about fictitious authors."""
