"""The Ray cluster: joining or starting it, its nodes, and how trials fit on them."""
