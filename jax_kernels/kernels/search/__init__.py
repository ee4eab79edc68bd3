"""The top k of a product, without storing the product. plan.py has the algorithm."""
