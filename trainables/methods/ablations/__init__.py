"""The DRUF paper's ablations, which keep its batches and replace its loss."""
