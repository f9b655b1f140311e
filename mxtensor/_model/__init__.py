"""What a model is made of: its weights, their roles, and the products that use them."""
