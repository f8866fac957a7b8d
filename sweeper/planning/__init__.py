"""Turns a spec into references and trials, with their ids and their cost."""
