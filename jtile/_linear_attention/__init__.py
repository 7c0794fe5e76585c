"""`gated_delta_rule` and `linear_attention`."""
