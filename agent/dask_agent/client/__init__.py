"""What users import on the client side."""
