"""The search on Ray Tune: which setting comes next, and which trial to prune."""
