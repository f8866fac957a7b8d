"""Fronts, choices and figures, made from result tables alone."""
