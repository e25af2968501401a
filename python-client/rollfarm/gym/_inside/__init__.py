"""What runs inside the sandbox. It is copied there, and imports only Gymnasium and NumPy."""
