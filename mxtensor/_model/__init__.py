"""What a model is made of: its weights, their roles and names on disk, and the products that use them."""
