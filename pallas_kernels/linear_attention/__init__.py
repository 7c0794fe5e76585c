"""The gated delta rule, and linear attention with scalar decay. `tokens.advance` defines both."""
