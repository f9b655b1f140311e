"""Packing a model's weights: the plan, its methods and its report."""
