"""What runs, and where: the command line, the spec, Ray, MLflow and the run folder."""
